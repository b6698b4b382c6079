"""Hypothesis strategies for meshes, shapes, specs and trees."""

import math

import torch
from hypothesis import strategies as st

import fzero as fz
from tests.support.meshes import LAUNCHED
from tests.support.programs import Pair, Record

_MESHES = [{"data": 2}, {"data": 3}, {"data": 4}, {"replica": 2, "data": 2}, {"data": 1}]

mesh_shapes = st.sampled_from([axes for axes in _MESHES if LAUNCHED in (0, math.prod(axes.values()))])
shapes = st.lists(st.sampled_from([3, 2, 5, 1, 4, 7, 0]), max_size=3).map(tuple)
seeds = st.integers(0, 2**16)


@st.composite
def specs(draw, ndim, axes):
    entries = [[] for _ in range(ndim)]
    for axis in draw(st.permutations(list(axes))):
        dim = draw(st.sampled_from([*range(ndim), *range(ndim), None]))
        if dim is not None:
            entries[dim].append(axis)
    return fz.P(*map(tuple, entries))


@st.composite
def nests(draw, indices):
    """A nest, for `programs.build`, with these leaves in this order."""
    if len(indices) == 1 and draw(st.integers(0, 3)) < 3:
        return indices[0]
    cuts = sorted(draw(st.sets(st.integers(1, len(indices) - 1), min_size=1, max_size=2))) if indices[1:] else []
    groups = [indices[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(indices)], strict=True)]
    kind = draw(st.sampled_from(["dict", list, tuple, *([Pair, Record] if len(groups) == 2 else [])]))
    return kind, [draw(nests(group)) for group in groups]


def random_tensor(shape, dtype, seed):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_floating_point or dtype.is_complex:
        return (
            torch.randn(shape, generator=generator, dtype=torch.complex128 if dtype.is_complex else torch.float64) / 2
        ).to(dtype)
    return torch.randint(0, 2 if dtype == torch.bool else 5, shape, generator=generator).to(dtype)
