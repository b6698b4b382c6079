"""A `Sharded` that is used as a tensor says what to use, and code that only probes it still works."""

import copy
import operator
import pprint
from collections.abc import Collection, Iterable

import numpy as np
import optree
import pytest
import torch

import fzero as fz

BINARY = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")),
    *(getattr(operator, name) for name in ("and_", "or_", "xor", "lshift", "rshift", "lt", "le", "gt", "ge", "iadd")),
    divmod,
]


@pytest.fixture
def x(mesh):
    return fz.shard(torch.ones(4, 2), fz.P("data"), mesh)


def test_arithmetic_says_to_use_tree_map(x):
    for operation in BINARY:
        for other in (2, x, torch.ones(2), np.ones(2), np.float32(2)):
            for operands in ((x, other), (other, x)):
                with pytest.raises(fz.UsageError, match=r"not a tensor.*fz\.tree_map"):
                    operation(*operands)
    for operation in (operator.neg, operator.pos, operator.invert, abs, round, np.exp, np.sum, torch.exp):
        with pytest.raises(fz.UsageError, match=r"not a tensor.*fz\.tree_map"):
            operation(x)


def test_reading_says_what_to_use(x):
    for use, fix in [
        (lambda: x[0], r"fz\.unshard\(x\)\[index\]"),
        (lambda: list(x), "iteration"),
        (lambda: operator.setitem(x, 0, 1), r"fz\.tree_map"),
        (lambda: 1 in x, r"fz\.unshard"),
        (lambda: len(x), r"x\.shape\[0\]"),
        (lambda: torch.tensor(x), r"fz\.unshard\(x\)"),
        (lambda: x == 0, r"fz\.tree_map"),
        (lambda: operator.ne(0.5, x), r"fz\.tree_map"),
        (lambda: setattr(x, "requires_grad", False), "frozen="),
        (lambda: setattr(x, "data", torch.zeros(4, 2)), r"fz\.tree_map"),
        (lambda: setattr(x, "grad", torch.zeros(4, 2)), r"optimizer\.update"),
        (lambda: bool(x), "is not None"),
        (lambda: float(x), r"fz\.unshard"),
        (lambda: int(x), r"fz\.unshard"),
        (lambda: f"{x:.2f}", r"fz\.unshard"),
        (lambda: np.asarray(x), r"fz\.unshard\(x\)\.numpy\(\)"),
        (lambda: np.stack([x, x]), r"fz\.unshard\(x\)\.numpy\(\)"),
        (lambda: fz.tree_map(lambda y: x[0], x), r"fz\.unshard\(x\)\[index\]"),
    ]:
        with pytest.raises(fz.UsageError, match=rf"Sharded\(float64\[4, 2\].*not a tensor.*{fix}"):
            use()
    with pytest.raises(AttributeError, match=r"fz\.unshard.*fz\.tree_map"):
        x.sum()


def test_probes_see_an_opaque_object(x):
    other = copy.deepcopy(x)
    assert x == x and x != other and x in [other, x] and {x: 1, other: 2}[x] == 1
    assert not isinstance(x, Iterable | Collection) and not hasattr(x, "grad") and operator.length_hint(x, 7) == 7
    assert optree.tree_leaves({"w": x}) == [x]
    assert f"{x}" == f"{x:>3}" == pprint.pformat(x) == repr(x)
    with pytest.raises(TypeError):
        len(x)


def test_ipython_shows_it(x):
    formatters = pytest.importorskip("IPython.core.formatters")
    shown, _ = formatters.DisplayFormatter().format(x)
    assert shown["text/plain"] == repr(x) and "<code>" in shown["text/html"]
