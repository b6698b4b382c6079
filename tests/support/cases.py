"""What the equivalence properties draw: a tree, a loss, a placement and options."""

import functools
import math
import tempfile
from typing import NamedTuple

import torch
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from tests.support import optimizers, programs, strategies
from tests.support.meshes import LAUNCHED

STEPS = 3
# On any leaf, relative to the largest magnitude involved (and to 1). The coarsest dtype that trains sets it.
BOUNDS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, fz.optim.sgd, {"lr": 0.05}),
    "momentum": (torch.optim.SGD, fz.optim.sgd, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}),
    # With a smaller eps, Adam would turn the rounding of a zero gradient into a visible step.
    "adamw": (torch.optim.AdamW, fz.optim.adamw, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
    "lamb": (optimizers.Lamb, fz.optim.lamb, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
    # Through from_torch: one that is known to be elementwise, one that is checked, one of leaves and one of the tree.
    **{
        f"torch {cls.__name__}": (cls, functools.partial(fz.optim.from_torch, cls), {"lr": 0.01} | options)
        for cls, options in [
            (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
            (optimizers.Momentum, {}),
            (optimizers.ClippedByLeaf, {}),
            (optimizers.ClippedByTree, {}),
        ]
    },
}

homes = st.sampled_from([tempfile.gettempdir(), "cpu", None])


class Leaf(NamedTuple):
    shape: tuple
    dtype: torch.dtype
    role: str  # "trains", or how it is frozen
    spec: fz.P


class Case(NamedTuple):
    axes: dict
    strict: bool
    small_buckets: bool  # so that a few leaves move as a large model's do
    leaves: list
    nest: object
    layers: list
    masked: bool
    local: bool
    rows: list
    default_specs: bool
    optimizer: str
    declared: str  # how the optimizer is presented
    resume: tuple | None  # another mesh and stage, for the last step
    options: dict
    seed: int


@st.composite
def cases(draw, dtypes, wrappers=None):
    axes = draw(strategies.mesh_shapes)
    leaves = []
    for _ in range(draw(st.integers(1, 6))):
        shape = draw(st.one_of(st.tuples(st.integers(1, 7), st.integers(1, 4)), strategies.shapes))
        role = draw(st.sampled_from([*["trains"] * 6, "parameter", "glob", "integer", "buffer"]))
        dtype = torch.int64 if role == "integer" else draw(st.sampled_from(dtypes))
        leaves.append(Leaf(shape, dtype, role, draw(strategies.specs(len(shape), axes))))
    tied = draw(st.lists(st.integers(0, len(leaves) - 1), max_size=2))
    nest = draw(strategies.nests(draw(st.permutations([*range(len(leaves)), *tied]))))
    layer = st.builds(
        programs.Layer,
        st.sampled_from(["matmul", "slice", "flat", "stacked"]),
        st.lists(st.sampled_from([path for path, _ in programs.places(nest)]), min_size=1, max_size=3),
        st.sampled_from(wrappers or list(WRAPPERS)),
        st.booleans(),
    )
    options = {
        "stage": draw(st.sampled_from([3, 2, 1, 0, 3])),
        "microbatches": draw(st.integers(1, 3)),
        "clip_norm": draw(st.sampled_from([None, 0.05, 100.0])),
        "donate": draw(st.booleans()),
        "keep_gathered": draw(st.sampled_from([0, 100, math.inf])),
        "offload": draw(st.none() | st.builds(fz.Offload, homes, homes)),
        "hpz": "replica" in axes and draw(st.booleans()),
        "remat": draw(st.sampled_from([False, True, 0.5])),
    }
    if size := draw(st.sampled_from([None, 2, None, 1, 3])):
        options |= {"microbatches": None, "microbatch_size": size, "bitwise": draw(st.booleans())}
    return Case(
        axes=axes,
        strict=not LAUNCHED and draw(st.booleans()),
        small_buckets=draw(st.booleans()),
        leaves=leaves,
        nest=nest,
        layers=draw(st.lists(layer, min_size=1, max_size=5)),
        masked=draw(st.booleans()),
        local=draw(st.booleans()),
        rows=draw(st.lists(st.sampled_from([7, 12, 5, 3, 2, 1, 13, 0]), min_size=STEPS, max_size=STEPS)),
        default_specs=draw(st.booleans()),
        optimizer=draw(st.sampled_from(list(OPTIMIZERS))),
        declared=draw(st.sampled_from(["as it is", "as it is", "whole", "elementwise", "partitioned"])),
        resume=None if LAUNCHED else draw(st.none() | st.tuples(strategies.mesh_shapes, st.integers(0, 3))),
        options=options,
        seed=draw(strategies.seeds),
    )


def reentrant(f):
    def call(weights, h):
        h = h if h.requires_grad else h.clone().requires_grad_()  # or the weights would get no gradient
        return checkpoint(functools.partial(fz.gathered(f), weights), h, use_reentrant=True)

    return call


WRAPPERS = {
    "gathered": fz.gathered,
    "plain": lambda f: f,
    "remat": fz.remat,
    "remat outside": lambda f: fz.remat(fz.gathered(f)),
    "remat inside": lambda f: fz.gathered(fz.remat(f)),
    "reentrant": reentrant,
}


def make_batch(case, rows, step):
    generator = torch.Generator().manual_seed(case.seed + step)
    return {
        "x": torch.randn(rows, programs.WIDTH, generator=generator),
        "y": torch.randn(rows, programs.WIDTH, generator=generator),
        "mask": torch.randint(3, (rows,), generator=generator),
        "route": torch.randint(3, (rows, len(case.layers)), generator=generator),
    }


def initial_values(case):
    return [strategies.random_tensor(leaf.shape, leaf.dtype, case.seed + i) for i, leaf in enumerate(case.leaves)]


def loss_fn_of(case):
    layers, masked, wrappers = case.layers, case.masked, WRAPPERS

    def loss_fn(params, batch):
        loss, weight = programs.loss_and_weight(layers, masked, lambda name, f: wrappers[name](f), params, batch)
        return fz.Loss(loss, weight) if masked else loss

    return loss_fn


def params_of(case, values):
    marks = {"parameter": lambda x: nn.Parameter(x, requires_grad=False), "buffer": nn.Buffer}
    leaves = [marks.get(leaf.role, torch.clone)(value) for leaf, value in zip(case.leaves, values, strict=True)]
    return programs.build(case.nest, leaves)


def specs_of(case):
    return programs.build(case.nest, [leaf.spec for leaf in case.leaves])


def frozen_of(case):
    last_paths = {index: ".".join(map(str, path)) or "*" for path, index in programs.places(case.nest)}
    return [path for index, path in last_paths.items() if case.leaves[index].role == "glob"]


def as_given(case, batch, mesh):
    own = {name: x.tensor_split(mesh.process_count)[mesh.process_index] for name, x in batch.items()}
    return fz.local(own) if case.local else batch
