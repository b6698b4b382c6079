"""fz.testing's strategies, with the meshes that this run can make."""

import torch
from hypothesis import strategies as st

from fzero.testing import strategies as published
from tests.support.meshes import LAUNCHED

mesh_shapes = published.mesh_shapes(min_ranks=LAUNCHED or 1, max_ranks=LAUNCHED or 4)
shapes = published.shapes()
seeds = st.integers(0, 2**16)
nests = published.nestings  # of indices, for `programs.build`
random_tensor = published.random_tensor


def specs(ndim, axes):
    return published.specs(torch.empty([0] * ndim), axes)
