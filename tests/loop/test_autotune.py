"""`fz.autotune` picks options that fit, and the fastest of them."""

import itertools
import math
import re
import time

import pytest
import torch

import fzero as fz
from fzero.loop import autotune
from fzero.loop.search import HEADROOM, MACHINES, OFFLOADS, Choice, Search
from tests.support import models
from tests.support.launcher import launch
from tests.support.memory import allocated_peak
from tests.support.meshes import shared_mesh

pytestmark = pytest.mark.float32

GPUS = fz.Mesh.abstract(data=8)


def job(rows=16):
    layer = fz.gathered(lambda w, b, h: h + models.layer(w, b, h).sin().exp())
    return lambda p, x: models.forward(p, x, layer).mean(), models.mlp(4, 256), torch.randn(rows, 128, 256)


def tune(mesh, memory, rows=16, **fixed):
    loss_fn, params, batch = job(rows)
    return fz.autotune(loss_fn, fz.optim.adamw(), mesh, params, batch, memory=memory, **fixed)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("memory", [100e6, 12e6, 20e6, 8e6])
def test_the_choice_fits_a_real_run(memory):
    mesh, (loss_fn, params, batch) = shared_mesh(data=2), job(rows=8)
    options = tune(mesh, memory, rows=8, donate=True, offload=None)
    assert options.keys() == {*Choice._fields, "donate"} and "chosen" in str(options) and " ms" in options._repr_html_()
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, **options)
    assert allocated_peak(mesh, lambda: trainer.step(trainer.step(trainer.init(params), batch)[0], batch)) <= memory


@pytest.mark.long
def test_the_clock_decides():
    """A layer that is slow to run makes recomputation dear, and a loss that is slow to call makes microbatches dear."""

    def choice(in_layer, in_loss):
        layer = fz.gathered(lambda w, b, h: time.sleep(in_layer * len(h)) or models.layer(w, b, h).sin().exp())

        def loss_fn(params, x):
            time.sleep(in_loss)
            return models.forward(params, x, layer).mean()

        arguments = loss_fn, fz.optim.sgd(), shared_mesh(data=2), models.mlp(4, 16), torch.randn(4, 4096, 16)
        plain = fz.zero(*arguments[:3], stage=2).plan(*arguments[3:])
        options = fz.autotune(*arguments, memory=0.9 * plain.peak_bytes, stage=2, offload=None)
        return options["microbatches"], bool(options["remat"])

    assert (choice(0.1, 0), choice(0, 0.3)) == ((2, False), (1, True))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("rows_interact, dropout", [(True, 0), (True, 0.01), (False, 0), (False, 0.5)])
def test_speed_is_no_reason_to_change_the_loss(monkeypatch, rows_interact, dropout):
    def loss_fn(w, x):
        z = torch.nn.functional.dropout(x @ w, dropout)
        return (z @ (z.T if rows_interact else w)).logsumexp(1).mean()

    monkeypatch.setattr(autotune, "_seconds", lambda trainer, *_: 1 / trainer._config.microbatches)
    batch = torch.randn(8, 64, generator=torch.Generator().manual_seed(0)) / 8
    options = fz.autotune(loss_fn, fz.optim.sgd(), shared_mesh(data=2), torch.eye(64), batch, memory="1GB", stage=2)
    assert options["microbatches"] == (1 if rows_interact else 4)


def test_microbatches_that_are_too_small_for_the_loss_are_passed_over():
    params, apply = fz.functional(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8)))
    arguments = lambda p, x: apply(p, x).repeat(1, 1000).sin().mean(), fz.optim.sgd(), GPUS, params, torch.ones(32, 4)
    memory = 0.9 * fz.zero(*arguments[:3]).plan(*arguments[3:]).peak_bytes
    assert fz.autotune(*arguments, memory=memory, stage=3, offload=None, remat=False)["microbatches"] == 2


def peak_of(choice):
    """A model of a plan, in which a second microbatch brings a sum of gradients."""
    state = {0: 160, 1: 100, 2: 70, 3: 40}[choice.stage] - {None: 0, "cpu": 20}.get(choice.offload, 30)
    activations = 10 * math.ceil(24 / choice.microbatches) * (1 - 0.8 * choice.remat)
    return state + activations + 15 * (choice.microbatches > 1)


@pytest.mark.parametrize("memory", range(20, 420, 40))
def test_the_search_misses_no_choice_that_could_be_the_fastest(memory):
    search = Search(lambda choice: (None, peak_of(choice)), {"keep_gathered": 0}, rows=24)
    found = search.candidates(memory)
    grid = itertools.product([1, 2, 3], search.counts, [0, 0.25, 0.5, 0.75, 1], [0], OFFLOADS)
    fitting = [choice for choice in itertools.starmap(Choice, grid) if peak_of(choice) <= memory * (1 - HEADROOM)]
    assert all(peak_of(choice) <= memory for choice in found) and len(search.plans) <= 60
    for machine in MACHINES:
        assert min(map(machine.time_of, found), default=0) == min(map(machine.time_of, fitting), default=0)
    assert search.counts == (1, 2, 3, 4, 6, 8, 12, 24)


@pytest.mark.long
def test_ample_memory_needs_no_saving_and_given_options_stay():
    assert tune(GPUS, "1 GiB") == {"stage": 1, "microbatches": 1, "remat": False, "keep_gathered": 0, "offload": None}
    fixed = {"stage": 3, "microbatches": 2, "remat": 0.3, "offload": "cpu", "precision": "bf16", "clip_norm": 1.0}
    options = tune(GPUS, "1gb", **fixed)
    assert options == fixed | {"keep_gathered": math.inf} and "not timed" in str(options)


@pytest.mark.long
def test_if_nothing_fits_the_error_gives_the_least_that_does():
    with pytest.raises(fz.UsageError, match=r"(?s)Nothing fits in 1 kB.*stage=.*activations.*donate=True") as caught:
        tune(GPUS, "1kB", remat=True)
    least = int(re.search(r"memory=(\d+)", str(caught.value))[1])
    options = tune(GPUS, least, remat=True)
    assert options.plan.peak_bytes == least and options["offload"] and "precision" not in options
    with pytest.raises(fz.UsageError, match="Nothing fits"):
        tune(GPUS, least - 1, remat=True)


@pytest.mark.long
def test_launched_processes_with_unequal_batches_agree():
    def program(number):
        loss_fn, params, batch = job(rows=1 + 3 * number)
        arguments = loss_fn, fz.optim.sgd(), fz.Mesh(device="cpu"), params, fz.local(batch)
        return dict(fz.autotune(*arguments, memory="9MB", stage=2, remat=False, offload=None))

    first, second = launch(program, 2, patience=300)
    assert first == second and first["microbatches"] > 1


@pytest.mark.parametrize("memory", ["40", "40 GiBs", "GB", -1, 0, None, True, math.nan])
def test_a_bad_budget(memory):
    with pytest.raises(fz.UsageError, match="memory"):
        tune(GPUS, memory)
