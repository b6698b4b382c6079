"""Small models of several families, each with a loss and a batch, for the benchmarks of plans."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss

WIDTH, LAYERS, VOCABULARY, TOKENS = 384, 6, 4096, 128


class Job(NamedTuple):
    loss_fn: Callable[..., Any]
    params: dict[str, Tensor]
    batch: Any


def _of_transformers(model: nn.Module, batch: dict[str, Tensor]) -> Job:
    params, apply = fz.functional(model.train())
    return Job(lambda params, batch: apply(params, **batch).loss, params, batch)


def _text(rows: int, *, padded: bool = False) -> dict[str, Tensor]:
    ids = torch.randint(3, VOCABULARY, (rows, TOKENS))
    mask = torch.arange(TOKENS) < TOKENS - 8 * padded * (torch.arange(rows)[:, None] % 3)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def _decoder(name: str, rows: int, **sizes: Any) -> Job:
    sizes |= {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 6, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(name, vocab_size=VOCABULARY, use_cache=False, **sizes)
    return _of_transformers(transformers.AutoModelForCausalLM.from_config(config), _text(rows))


def gpt(rows: int, width: int = WIDTH) -> Job:
    params, apply = fz.functional(GPT(VOCABULARY, TOKENS, width, LAYERS, heads=6))
    return Job(lambda params, ids: next_token_loss(apply(params, ids), ids), params, _text(rows)["input_ids"])


def bert(rows: int) -> Job:
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 6}
    config = transformers.BertConfig(vocab_size=VOCABULARY, intermediate_size=4 * WIDTH, **sizes)
    return _of_transformers(transformers.BertForMaskedLM(config), _text(rows, padded=True))


def t5(rows: int) -> Job:
    sizes = {"d_model": WIDTH, "d_ff": 4 * WIDTH, "num_layers": LAYERS // 2, "num_heads": 6}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, use_cache=False, **sizes)
    return _of_transformers(transformers.T5ForConditionalGeneration(config), _text(rows, padded=True))


def _images(rows: int, side: int) -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.randint(10, (rows,))}


def vit(rows: int) -> Job:
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 6, "image_size": 176}
    config = transformers.ViTConfig(intermediate_size=4 * WIDTH, num_labels=10, **sizes)
    return _of_transformers(transformers.ViTForImageClassification(config), _images(rows, 176))


def resnet(rows: int) -> Job:
    config = transformers.ResNetConfig(depths=[2, 2, 2, 2], num_labels=10)
    return _of_transformers(transformers.ResNetForImageClassification(config), _images(rows, 160))


def mlp(rows: int) -> Job:
    """Plain functions of a pytree."""
    layer = fz.gathered(lambda weights, x: x + F.gelu(x @ weights["up"]) @ weights["down"])
    shapes = {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    params: Any = [{name: torch.randn(shape) / 40 for name, shape in shapes.items()} for _ in range(2 * LAYERS)]

    def loss_fn(params: Any, x: Tensor) -> Tensor:
        return functools.reduce(lambda x, weights: layer(weights, x), params, x).square().mean()

    return Job(loss_fn, params, torch.randn(rows, TOKENS, WIDTH))


FAMILIES: dict[str, Callable[[int], Job]] = {
    "GPT": gpt,
    "Llama": functools.partial(_decoder, "llama", intermediate_size=1024),
    "Mixtral": functools.partial(_decoder, "mixtral", intermediate_size=512, num_local_experts=4),
    "BERT": bert,
    "T5": t5,
    "ViT": vit,
    "ResNet": resnet,
    "MLP": mlp,
}
