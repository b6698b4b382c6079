"""The engines that the benchmarks compare. Each trains a language model with fused AdamW, clipping at 1."""

import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from fzero.runtime.mesh import run

Step = Callable[[Tensor], float]  # from this process's rows to a loss, whose mean over the processes is the step's

LR, CLIP, VOCABULARY = 3e-4, 1.0, 4096
LIMIT = "Limit"


class Llama(nn.Module):
    """transformers' Llama in the proportions of Llama 3 8B, from tokens to logits."""

    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        import transformers

        super().__init__()
        heads = max(2, width // 128)
        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=7 * width // 2,
            num_hidden_layers=layers,
            num_attention_heads=heads,
            num_key_value_heads=max(1, heads // 4),
            use_cache=False,
        )
        self.llama = transformers.LlamaForCausalLM(config)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.llama.model.layers

    def forward(self, tokens: Tensor) -> Tensor:
        # Without a mask of its final shape, transformers would read the positions, which a meta tensor does not have.
        length = tokens.shape[1]
        mask = tokens.new_ones(1, 1, length, length, dtype=torch.bool) if tokens.is_meta else None
        return self.llama(tokens, attention_mask=mask).logits


class Workload(NamedTuple):
    layers: int
    width: int
    tokens: int  # a rank
    ranks: int = 2
    device: str = "cpu"
    bf16: bool = False
    family: Literal["GPT", "Llama"] = "GPT"
    vocabulary: int = VOCABULARY

    def model(self) -> "GPT | Llama":
        torch.manual_seed(0)
        with torch.device(self.device):
            if self.family == "Llama":
                return Llama(self.vocabulary, self.width, self.layers)
            return GPT(self.vocabulary, self.tokens, self.width, self.layers, heads=max(1, self.width // 64))

    def batch(self, step: int) -> Tensor:
        generator = torch.Generator().manual_seed(step)
        return torch.randint(self.vocabulary, (self.ranks, self.tokens + 1), generator=generator)

    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._replace(device="meta").model().parameters())

    @property
    def tolerance(self) -> float:
        """How far rounding may take the engines' losses apart."""
        return 2e-2 if self.bf16 else 1e-4

    def __str__(self) -> str:
        return (
            f"{self.family} of {self.parameters() / 1e6:,.1f}M parameters "
            f"({self.layers} layers, width {self.width}), "
            f"{self.tokens} tokens on each of {self.ranks} {self.device} ranks, in {'bf16' if self.bf16 else 'fp32'}"
        )


@functools.cache
def launched_mesh(device: str) -> fz.Mesh:
    """It also starts the process group that the peers use."""
    return fz.Mesh(device=device)


def loss_of(model: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    return next_token_loss(model(rows[:, :-1]).float(), rows[:, 1:])


def build(name: str, workload: Workload, mesh: fz.Mesh) -> Step:
    """The engine with a name such as "FSDP2" or "fzero 3, compiled"."""
    kind, _, variant = name.partition(", ")
    match kind.split():
        case ["Limit"]:
            return limit(workload)
        case ["Plain"]:
            return torch_step(workload.model().to(torch.bfloat16 if workload.bf16 else torch.float32))
        case ["DDP"]:
            return torch_step(nn.parallel.DistributedDataParallel(workload.model(), gradient_as_bucket_view=True))
        case ["FSDP2"]:
            return fsdp2(workload, compiled=variant == "compiled")
        case ["DeepSpeed", stage]:
            return deepspeed(workload, int(stage))
        case ["fzero", stage]:
            budget = math.inf if variant == "weights kept" else 0
            step = fzero(workload, mesh, stage=int(stage), compile=variant == "compiled", keep_gathered=budget)
            return without_headers(step, mesh) if variant == "no headers" else step
    raise ValueError(f"There is no engine named {name!r}.")


def limit(workload: Workload) -> Step:
    """No communication: forward, backward, and a fused update of 1/N of each weight. Its loss is its own."""
    model = workload.model()
    parameters = list(model.parameters())
    shards = [parameter.detach().chunk(workload.ranks)[0] for parameter in parameters]
    optimizer = torch.optim.AdamW(shards, LR, fused=True)

    def step(rows: Tensor) -> float:
        loss = loss_of(model, rows)
        for shard, grad in zip(shards, torch.autograd.grad(loss, parameters), strict=True):
            shard.grad = grad[: len(shard)]
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def torch_step(model: nn.Module) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)

    def step(rows: Tensor) -> float:
        loss = loss_of(model, rows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def fsdp2(workload: Workload, compiled: bool) -> Step:
    model, mesh = workload.model(), init_device_mesh(workload.device, (workload.ranks,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if workload.bf16 else MixedPrecisionPolicy()
    for block in model.blocks:
        if compiled:
            block.compile()
        fully_shard(block, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)  # by default the root stays gathered, which is its faster setting
    return torch_step(model)


def import_deepspeed(device: str) -> Any:
    os.environ["DS_ACCELERATOR"] = device
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        import deepspeed
    deepspeed.utils.logger.setLevel(logging.ERROR)
    return deepspeed


def deepspeed(workload: Workload, stage: int) -> Step:
    """With the fastest settings that a search found on CPUs: see docs/benchmarks.md."""
    model = workload.model()
    block = sum(parameter.numel() for parameter in model.blocks[0].parameters())
    zero = {"stage": stage, "reduce_bucket_size": block, "allgather_bucket_size": block}
    if stage == 3:
        zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": block}
        zero |= {"reduce_scatter": False, "sub_group_size": block}
    else:
        zero |= {"contiguous_gradients": False}
    return _deepspeed_step(workload, model, torch.optim.AdamW(model.parameters(), LR, fused=True), zero)


def deepspeed_offloaded(workload: Workload, stage: int) -> Step:
    """With its own CPU optimizer, and its default buckets. At stage 3 the parameters are offloaded too."""
    model, home = workload.model(), {"device": "cpu", "pin_memory": workload.device == "cuda"}
    zero = {"stage": stage, "offload_optimizer": home} | ({"offload_param": home} if stage == 3 else {})
    adam = import_deepspeed(workload.device).ops.adam.DeepSpeedCPUAdam
    return _deepspeed_step(workload, model, adam(model.parameters(), LR, weight_decay=0.01), zero)


def _deepspeed_step(
    workload: Workload, model: nn.Module, optimizer: torch.optim.Optimizer, zero: dict[str, Any]
) -> Step:
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": CLIP, "zero_optimization": zero}
    config["bf16"] = {"enabled": workload.bf16}
    engine = import_deepspeed(workload.device).initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(rows: Tensor) -> float:
        loss = loss_of(engine, rows)
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


def fzero(workload: Workload, mesh: fz.Mesh, *, born_sharded: bool = False, **options: Any) -> Step:
    """A workload on the meta device stays there, unless its model is to be `born_sharded`."""
    if workload.device == "meta" and not born_sharded:
        params, apply = fz.functional(workload.model())
    else:
        params, apply = fz.functional(workload.model(), mesh, offload=options.get("offload"))

    def loss_fn(params: Any, rows: Tensor) -> Tensor:
        return loss_of(functools.partial(apply, params), rows)

    precision = "bf16" if workload.bf16 else None
    trainer = fz.zero(loss_fn, fz.optim.adamw(LR), mesh, clip_norm=CLIP, donate=True, precision=precision, **options)
    state = trainer.init(params, donate=True)

    def step(rows: Tensor) -> float:
        nonlocal state
        state, metrics = trainer.step(state, fz.local(rows))
        return metrics.loss

    return step


def without_headers(step: Step, mesh: fz.Mesh) -> Step:
    """`step` with each rank assuming that the others agree, as they do here. This shows what agreement costs."""
    transport = run(mesh, "the benchmark", lambda rank: rank.transport)

    def unchecked(rows: Tensor) -> float:
        with mock.patch.object(transport, "maximum_of_headers", lambda header: header):
            return step(rows)

    return unchecked


built: dict[str, Step] = {}


def build_on_rank(name: str, workload: Workload) -> None:
    built[name] = build(name, workload, launched_mesh(workload.device))


def step_on_rank(name: str, workload: Workload, number: int) -> tuple[float, float]:
    """The seconds and the loss of one step, from an idle device to an idle device."""
    rows, synchronize = (
        workload.batch(number)[dist.get_rank(), None],
        torch.get_device_module(workload.device).synchronize,
    )
    rows = rows.to(workload.device)
    dist.all_reduce(torch.zeros(1, device=workload.device))
    synchronize()
    start = time.perf_counter()
    loss = built[name](rows)
    synchronize()
    return time.perf_counter() - start, loss
