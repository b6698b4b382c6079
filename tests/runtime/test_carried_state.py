"""Python state that a function changes lives from call to call on local workers, as under a launcher."""

import collections
import functools
import gc
import itertools
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fzero as fz
from fzero.runtime.local.sync import sending
from fzero.runtime.mesh import run
from tests.support.meshes import each_rank

TOTAL = 0


def losses(loss_fn, mesh, steps=3, optimizer=None, consts=()):
    trainer = fz.zero(loss_fn, optimizer or fz.optim.sgd(0.0), mesh)
    state, found = trainer.init(torch.ones(1)), []
    for _ in range(steps):
        state, metrics = trainer.step(state, torch.arange(3.0), *consts)
        found.append(metrics.loss)
    return found


def in_a_cell():
    count = 0

    def advance():
        nonlocal count
        count += 1

    return lambda: advance() or count


def in_a_global():
    globals()["TOTAL"] = 0

    def advance():
        global TOTAL
        TOTAL += 1
        return TOTAL

    return advance


def in_an_object():
    class Annealer:
        calls = 0

        def __call__(self):
            type(self).calls += 1
            self.beta = getattr(self, "beta", 1) / 2
            return self.beta + self.calls

    return Annealer()


def in_a_partial():
    return functools.partial(lambda table: table.update(["calls"]) or table["calls"], table=collections.Counter())


def in_tensors():
    small, large, array = torch.zeros(()), torch.zeros(2**18), np.zeros(1)
    return lambda: float(small.data.add_(1) + large.add_(1)[0] + np.add(array, 1, out=array)[0])


def in_a_module():
    norm = nn.BatchNorm1d(1)
    return lambda: (norm(torch.tensor([[1.0], [3.0]])), norm.running_mean.item())[1]


def in_generators():
    modern, older, python = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)
    generator, sobol = torch.Generator().manual_seed(0), torch.quasirandom.SobolEngine(1)
    return lambda: (
        modern.random() + older.rand() + python.random() + float(torch.rand((), generator=generator) + sobol.draw())
    )


def in_iterators():
    count, cycle = itertools.count(), itertools.cycle([10, 20, 40])
    return lambda: next(count) + next(cycle)


def in_a_window():
    recent = collections.deque(maxlen=2)
    return lambda: recent.append(sum(recent) + 1) or sum(recent)


def in_what_cannot_be_pickled():
    box = {}
    return lambda: next(box.setdefault("numbers", (n for n in range(1, 9))))


STATEFUL = [value for name, value in list(globals().items()) if name.startswith("in_")]


@pytest.mark.sweep(5)
@pytest.mark.parametrize("make", STATEFUL)
def test_state_moves_on_as_in_one_process(mesh, make):
    plain = make()
    expected = [plain() for _ in range(4)]
    advance = make()
    assert losses(lambda w, x: w.sum() * advance(), mesh, 4) == pytest.approx(expected) and len(set(expected)) == 4


def test_the_program_reads_and_changes_it_between_calls(mesh):
    advance = in_a_cell()
    assert losses(lambda w, x: w.sum() * advance(), mesh, 2) == [1, 2]
    assert advance() == 3
    assert each_rank(mesh, lambda rank: advance()) == [4] * 3


def test_a_schedule_and_a_const_have_state_too(mesh):
    advance, generator = in_a_cell(), np.random.default_rng(0)
    assert losses(lambda w, x: w.sum(), mesh, optimizer=fz.optim.sgd(lambda step: advance())) == [1, 0, -2]
    found = losses(lambda w, x, rng: w.sum() * rng.random(), mesh, consts=[generator])
    assert [*found, generator.random()] == pytest.approx(np.random.default_rng(0).random(4).tolist())


def test_each_rank_has_its_own_until_the_program_sets_it(mesh):
    stats, history = {"seen": 0, "scale": 1}, collections.defaultdict(list)

    def count(rank):
        if rank.index != 1:
            stats["seen"] += rank.index + 1
        history["ranks"].append(rank.index)
        return stats["seen"] * stats["scale"], sum(history["ranks"])

    assert each_rank(mesh, count) == [(1, 0), (0, 1), (3, 2)]
    stats["scale"] = 10
    assert each_rank(mesh, count) == [(20, 0), (0, 2), (60, 4)]
    assert stats["seen"] == 2 and history == {"ranks": [0, 0]}
    stats["seen"] = 5
    history["ranks"].clear()
    assert each_rank(mesh, count) == [(60, 0), (50, 1), (80, 2)]


@pytest.fixture
def sizes(monkeypatch):
    """The bytes of each call."""
    sizes, pickle_call = [], sending.Sender.pickle_call

    def measured(*args):
        data, shared = pickle_call(*args)
        sizes.append(len(data))
        return data, shared

    monkeypatch.setattr(sending.Sender, "pickle_call", measured)
    return sizes


@pytest.mark.long
@pytest.mark.parametrize("kind", [list, dict])
def test_a_log_fills_in_the_program_and_does_not_make_calls_grow(mesh, sizes, kind):
    log = kind()

    def note(rank):
        entry = torch.tensor(len(log) + 100 * rank.index)
        log.append(entry) if kind is list else log.setdefault(len(log), entry)
        return sum(int(log[index]) for index in range(len(log)))

    for _ in range(25):
        totals = each_rank(mesh, note)
    assert totals == [300, 2800, 5300] and [log[index] for index in range(len(log))] == list(range(25))
    assert sizes[-1] == sizes[-5]
    log.clear()
    assert each_rank(mesh, note) == [0, 100, 200]


@pytest.mark.parametrize("cleared_by", ["the loss", "the program"])
def test_a_scratch_list_of_activations_stays_on_the_workers(mesh, sizes, cleared_by):
    features = []

    def loss_fn(w, x):
        if cleared_by == "the loss":
            features.clear()
        features.extend([w * torch.ones(2**18), w, 2 * w])
        return sum(feature.mean() for feature in features)

    for _ in range(2):
        assert losses(loss_fn, mesh, 1) == [4]
        assert features[2] == 2 and sizes[-1] < 2**16
        with pytest.raises(fz.UsageError, match="return it through aux"):
            features[0].mean()
        if cleared_by == "the program":
            features.clear()


def test_a_cache_is_filled_once_and_serves_the_program_too(mesh, sizes):
    cache, fills = {}, []

    def table(length):
        if length not in cache:
            fills.append(length)
            cache[length] = torch.ones(length)
        return cache[length]

    assert losses(lambda w, x: w.sum() * table(2**18).mean(), mesh) == [1] * 3
    assert fills == [2**18] and sizes[-1] < 2**16
    table(2**18).mul_(2)
    assert each_rank(mesh, lambda rank: table(2**18).mean().item()) == [2] * 3 and fills == [2**18]


def test_state_outlives_an_error(mesh):
    advance = in_a_cell()
    with pytest.raises(fz.RankError, match="ZeroDivisionError"):
        each_rank(mesh, lambda rank: advance() / 0)
    assert advance() == 2


def test_an_iterator_that_cannot_be_replaced_is_refused(mesh):
    draw = itertools.count().__next__
    with pytest.raises(fz.UsageError, match="advanced the iterator draw"):
        each_rank(mesh, lambda rank: draw())


def test_workers_let_go_of_what_the_program_has_dropped(mesh, request):
    gc.disable()  # a reference cycle would keep a call's arguments, and their memory, until a collection
    request.addfinalizer(gc.enable)
    box = []
    each_rank(mesh, lambda rank: box.append(threading.Event()) or setattr(rank, "watched", weakref.ref(box[0])))
    assert each_rank(mesh, lambda rank: rank.watched() is None) == [False] * 3
    box = None
    each_rank(mesh, lambda rank: None)
    assert each_rank(mesh, lambda rank: rank.watched() is None) == [True] * 3


def test_a_class_that_comes_back_in_a_result_still_sees_the_programs_globals(mesh, monkeypatch):
    class Result:
        def total(self):
            return TOTAL

    assert type(run(mesh, "a test", lambda rank: Result())) is Result
    monkeypatch.setitem(globals(), "TOTAL", 41)
    assert Result().total() == 41
