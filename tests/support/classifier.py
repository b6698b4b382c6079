"""A user's own module of models and losses. Unlike a test file, it is not registered to be pickled by value."""

import torch
from torch import nn
from torch.nn import functional as F

TOKENS, LENGTH, WIDTH, CLASSES = 11, 3, 8, 5


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 13)
        self.down = nn.Linear(13, WIDTH)

    def forward(self, h):
        return h + self.down(F.gelu(self.up(self.norm(h))))


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens):
        # Made in the rank's default dtype: in any but float32, the first block would refuse the sum.
        positions = torch.linspace(0, 1, LENGTH * WIDTH).reshape(LENGTH, WIDTH)
        h = self.embed(tokens) + positions
        for block in self.blocks:
            h = block(h)
        return self.head(h.mean(1))


def loss_of(forward, batch):
    return F.cross_entropy(forward(batch["tokens"]), batch["labels"])


class Objective:
    """A loss function for `fz.zero`."""

    def __init__(self, apply):
        self.apply = apply

    def __call__(self, params, batch):
        return loss_of(lambda tokens: self.apply(params, tokens), batch)

    def logits(self, params, batch):
        return self.apply(params, batch["tokens"])


def make_batch(rows=13):
    return {"tokens": torch.randint(TOKENS, (rows, LENGTH)), "labels": torch.randint(CLASSES, (rows,))}
