"""Train a small character-level GPT with fzero, and check it against unsharded PyTorch."""

import argparse
import hashlib
import io
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import fzero as fz
from fzero import tree as trees
from fzero.demo.gpt import GPT, next_token_loss
from fzero.demo.text import read_text
from fzero.errors import require_int
from fzero.runtime.launch.env import read_launch

CONTEXT, ROWS, SAMPLE_LENGTH, SCORED_ROWS = 64, 16, 200, 512


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fzero.demo", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own help topics")
    parser.add_argument("--ranks", type=int, help="default: all launched processes, else all GPUs, else 2")
    parser.add_argument("--stage", type=int, default=3, help="the ZeRO stage, 0 to 3 (default: 3)")
    parser.add_argument("--steps", type=int, default=400, help="default: 400")
    parser.add_argument("--bitwise", action="store_true", help="train to the same bits on any mesh, and print a hash")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    return parser.parse_args()


def make_mesh(ranks: int | None) -> fz.Mesh:
    gpus, is_launched = torch.cuda.device_count(), read_launch(os.environ) is not None
    if ranks is None:
        return fz.Mesh() if is_launched or gpus else fz.Mesh(data=2)
    too_few_gpus = not is_launched and ranks > gpus
    return fz.Mesh(data=require_int("--ranks", ranks, 1), device="cpu" if too_few_gpus else None)


def run(text: str, mesh: fz.Mesh, stage: int, steps: int, seed: int = 0, **options: Any) -> float:
    """Returns the final loss. `options` go to `fz.zero`."""

    def say(line: str) -> None:
        if mesh.process_index == 0:
            print(line, flush=True)

    alphabet = sorted(set(text))
    code = {character: number for number, character in enumerate(alphabet)}
    windows = torch.tensor([code[character] for character in text]).unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(seed)
    model = GPT(len(alphabet), CONTEXT, width=128, layers=3, heads=4)
    params, apply = fz.functional(model)

    def loss_fn(params: dict[str, Tensor], batch: Tensor) -> Tensor:
        return next_token_loss(apply(params, batch[:, :-1]), batch[:, 1:])

    def generate(params: dict[str, Tensor], tokens: Tensor) -> Tensor:
        for _ in range(SAMPLE_LENGTH):
            chances = (apply(params, tokens[:, -CONTEXT:])[:, -1] / 0.6).softmax(-1)
            tokens = torch.cat([tokens, torch.multinomial(chances, 1)], dim=1)
        return tokens

    def next_batch() -> Tensor:
        return windows[torch.randint(len(windows), (ROWS,))]

    schedule = fz.optim.warmup_cosine_decay_schedule(1e-4, 5e-3, steps // 10, steps, 5e-4)
    trainer = fz.zero(loss_fn, fz.optim.adamw(schedule), mesh, stage=stage, clip_norm=1.0, donate=True, **options)
    state = trainer.init(params)
    count = sum(leaf.numel() for leaf in params.values())
    say(f"A GPT of {count:,} parameters learns {len(text):,} characters, at stage {stage} on {mesh}.")

    for step in (bar := tqdm(range(steps), unit="step", leave=False, disable=mesh.process_index > 0, mininterval=0.5)):
        state, metrics = trainer.step(state, next_batch())
        bar.set_postfix_str(f"loss {metrics.loss:.3f}", refresh=False)
        if step == 0 or (step + 1) % -(-steps // 8) == 0 or step == steps - 1:
            bar.clear()
            say(f"step {step + 1:4}  loss {metrics.loss:.3f}")

    if options.get("bitwise"):
        say(f"Hash of the state and of the last loss and norm: {hash_of((state, metrics.loss, metrics.grad_norm))}")

    sample = fz.evaluate(generate)(state.params, windows[:1, :16])
    say(f"\nA sample:\n{''.join(alphabet[number] for number in sample[0].tolist())}\n")

    held, whole = state_bytes(state, mesh)
    say(f"State (weights and AdamW's moments): {held / 1e6:.2f} MB a rank, against {whole / 1e6:.2f} MB unsharded.")

    model.load_state_dict(fz.unshard(state.params))
    scored = windows[:: -(-len(windows) // SCORED_ROWS)]
    with torch.no_grad():
        final_loss = next_token_loss(model(scored[:, :-1]), scored[:, 1:]).item()
    say(f"Final loss, in plain PyTorch on {len(scored)} passages from all over the text: {final_loss:.3f}")

    batch = next_batch()
    grads = fz.unshard(trainer.gradients(state, batch)[2])
    next_token_loss(model(batch[:, :-1]), batch[:, 1:]).backward()
    expected = torch.cat([params[name].grad.flatten() for name in params])
    error = (torch.cat([grads[name].flatten() for name in params]) - expected).norm() / expected.norm()
    say(f"Distance of the gradient from unsharded PyTorch's, relative to its norm: {error:.1e}")
    return final_loss


def hash_of(tree: Any) -> str:
    """Equal for trees with equal bits."""
    digest = hashlib.sha256()
    for leaf in trees.flatten(fz.unshard(tree)).leaves:
        digest.update(leaf.numpy().tobytes() if isinstance(leaf, Tensor) else repr(leaf).encode())
    return digest.hexdigest()[:16]


def state_bytes(state: fz.State, mesh: fz.Mesh) -> tuple[int, int]:
    """The memory behind the shards of the rank that holds most, and the size of the whole."""
    leaves = [leaf for leaf in trees.flatten(state).leaves if isinstance(leaf, fz.Sharded)]

    def held(*shards: Any) -> Tensor:
        return torch.tensor([sum(shard.untyped_storage().nbytes() for shard in shards)])

    measure = fz.shard_map(held, mesh, in_specs=tuple(leaf.spec for leaf in leaves), out_specs=fz.P(tuple(mesh.shape)))
    return int(fz.unshard(measure(*leaves)).max()), sum(leaf.numel() * leaf.dtype.itemsize for leaf in leaves)


def main() -> None:
    arguments = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):  # the sample may have characters that the terminal lacks
        sys.stdout.reconfigure(errors="replace")
    try:
        steps = require_int("--steps", arguments.steps, 1)
        text = read_text(arguments.text, at_least=CONTEXT + 1)
        with make_mesh(arguments.ranks) as mesh:
            options: dict[str, Any] = {"microbatch_size": 2, "bitwise": True} if arguments.bitwise else {}
            run(text, mesh, arguments.stage, steps, **options)
    except fz.Error as error:
        sys.exit(f"fzero.demo: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
