"""Calling the user's function an extra time leaves no trace."""

import functools
import itertools
import logging
import random
import sys
import types
import warnings
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

import fzero as fz
from fzero.runtime.serialization.captured import CannotRestore, without_side_effects

CALLS = 0


class Annealer:
    __slots__ = ("beta", "unset")
    made = 0

    def __init__(self):
        self.beta = 0

    def __call__(self):
        self.beta += 1
        self.unset = getattr(self, "unset", 0) + 1
        Annealer.made += 1
        return self.beta, self.unset


def stateful():
    count, table, recent, seen = 0, Counter(), deque(maxlen=2), set()
    space, annealer, norm = types.SimpleNamespace(log=[]), Annealer(), nn.BatchNorm1d(2)
    small, large, array = torch.zeros(2), torch.zeros(2**18), np.zeros(2)
    draws = [np.random.default_rng(0).random, np.random.RandomState(0).randn, random.Random(0).random]
    draws.append(functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(0)))
    draws.append(torch.quasirandom.SobolEngine(1).draw)

    @torch.no_grad()
    def function(memo=[]):  # noqa: B006
        nonlocal count
        count += 1
        table["calls"] += 1
        for log in recent, space.log, memo:
            log.append(count)
        seen.add(len(seen))
        small.data.add_(1), large.data.add_(1), np.add(array, 1, out=array), norm(torch.eye(2))
        sums = [float(each.sum()) for each in (small, large, array, norm.running_mean)]
        return repr([count, table, recent, seen, space, memo, annealer(), sums, [draw() for draw in draws]])

    return function


def test_extra_calls_change_no_later_result():
    plain, checked = stateful(), stateful()
    for _ in range(3):
        with without_side_effects(checked):
            first = checked()
            assert checked() != first
        assert checked() == plain() == first


def test_globals_class_attributes_and_own_modules_are_put_back_after_an_error(monkeypatch):
    settings = types.ModuleType("own_settings")
    settings.scale = 1
    monkeypatch.setitem(sys.modules, "own_settings", settings)

    def function():
        global CALLS, BRAND_NEW
        import own_settings

        CALLS += 1
        BRAND_NEW = Annealer()()
        own_settings.scale *= 2
        raise KeyError

    made = Annealer.made
    with pytest.raises(KeyError), without_side_effects(function):
        function()
    assert (CALLS, Annealer.made, settings.scale) == (0, made, 1) and "BRAND_NEW" not in globals()


def test_a_hook_is_found_through_apply():
    model, calls = nn.Linear(1, 1), Annealer()
    model.register_forward_hook(lambda module, args, out: out * calls()[0])
    params, apply = fz.functional(model)
    with without_side_effects(lambda: apply):
        apply(params, torch.ones(1))
        assert calls.beta == 1
    assert calls.beta == 0


def test_it_is_silent(capsys, caplog):
    with warnings.catch_warnings(action="error"), without_side_effects():
        print("out"), print("err", file=sys.stderr), warnings.warn("warned", stacklevel=1), logging.error("logged")
        breakpoint()
    logging.error("afterwards")
    assert capsys.readouterr() == ("", "") and caplog.messages == ["afterwards"]


@pytest.mark.parametrize("iterator", [itertools.count(), (n for n in range(3)), iter([1])])
def test_an_iterator_is_refused_on_entry(iterator):
    with pytest.raises(CannotRestore, match="iterator is an iterator"), without_side_effects(lambda: next(iterator)):
        pytest.fail("the block ran")
