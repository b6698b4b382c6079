"""Many ranks, many steps, and what agreement costs."""

import gc
import threading
import time

import psutil
import pytest
import torch

import fzero as fz
from fzero.runtime.backend import process_groups, transport
from fzero.runtime.backend.failure_detector import neighbours
from tests.support import models
from tests.support.checks import assert_gradients_match
from tests.support.launcher import launch
from tests.support.meshes import each_rank

pytestmark = pytest.mark.sweep


def routed(params, batch):
    h = batch["x"]
    for i in batch["route"][0].tolist():
        h = fz.gathered(models.layer)(params[f"w{i}"], params[f"b{i}"], h)
    return h.square().mean()


def routed_batch(rows):
    return models.regression(rows) | {"route": torch.randint(4, (rows, 3))}


@pytest.mark.long
def test_eight_ranks_on_their_own_paths():
    with fz.Mesh(replica=2, data=4, device="cpu") as mesh:
        assert_gradients_match(routed, models.mlp(4), routed_batch(19), mesh, microbatches=2)


@pytest.mark.long
def test_headers_travel_up_and_down_a_tree():
    def program(number):
        process_groups.FAN_IN = 2  # three tiers, and a group of one
        with fz.Mesh(device="cpu") as mesh:
            assert_gradients_match(routed, models.mlp(4), routed_batch(7), mesh)
            return each_rank(mesh, lambda rank: rank.transport.maximum_of_headers([int(i == number) for i in range(5)]))

    assert launch(program, 5) == [[[1] * 5] * 5] * 5


def test_tiers_and_lifelines_grow_with_the_logarithm():
    assert [len(process_groups.header_tree(size)) for size in (1, 2, 8, 9, 1024)] == [0, 1, 1, 2, 4]
    assert max(len(neighbours(rank, 1024)) for rank in range(1024)) < 20
    assert all(rank in neighbours(peer, 11) for rank in range(11) for peer in neighbours(rank, 11))


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("collectives", [0, 3])
@pytest.mark.parametrize("depth", [2, 12])
def test_headers_of_a_step_that_repeats(mesh, stage, depth, collectives, microbatches):
    def loss_fn(params, batch):
        calls = iter(range(collectives))

        def layer(w, b, h):
            return h if next(calls, None) is not None and fz.psum(1, "data") < 0 else models.layer(w, b, h)

        return (layer(params["w0"], params["b0"], models.forward(params, batch["x"], layer))).mean()

    def count():
        return each_rank(mesh, lambda rank: rank.checker.headers)[0]

    trainer, batch = (
        fz.zero(loss_fn, fz.optim.adamw(), mesh, stage=stage, microbatches=microbatches),
        models.regression(),
    )
    state = trainer.init(models.mlp(depth))
    for _ in range(2):
        state, _ = trainer.step(state, batch)
    idle, before = -(count() - count()), count()
    trainer.step(state, batch)
    assert count() - before - idle == 4 + microbatches * (1 + collectives)


def resources():
    gc.collect()
    process = psutil.Process()
    return process.memory_info().rss, (process.num_fds(), process.num_threads(), threading.active_count())


def soak(mesh, steps):
    """Ranks branch, and now and then one raises or is late. Returns their resources after a fifth, and at the end.

    A rank's first long wait pages in 2 MiB of library code, so that must not be left to the machine's load.
    """

    def loss_fn(params, batch, fails, late=None):
        if fz.axis_index("data") == late:
            time.sleep(3 * transport._WAIT_SLICE.total_seconds())
        return fz.Loss(routed(params, batch) / (not fails or fz.axis_index("data")) ** -1, aux=batch["x"])

    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, donate=True, clip_norm=1.0)
    state, measured = trainer.init(models.mlp(4)), []
    for step in range(1, steps + 1):
        if step % 50 == 0:
            with pytest.raises(fz.RankError):
                trainer.step(state, routed_batch(5), True)
        state, _ = trainer.step(state, routed_batch(5), False, {10: 0, 20: 1}.get(step % 100))
        if step in (steps // 5, steps):
            measured.append([resources(), *each_rank(mesh, lambda rank: resources())])
    return measured


@pytest.mark.long
@pytest.mark.timeout(1800)  # it takes 9 minutes on two slow cores
@pytest.mark.parametrize("launched", [False, True], ids=["local", "launched"])
def test_a_soak_of_5000_steps(launched):
    def program(number):
        with fz.Mesh(data=2, device="cpu") as mesh:
            return soak(mesh, 5000)

    early, late = launch(program, 2, patience=1700)[0] if launched else program(0)
    growth = [after - before for (before, _), (after, _) in zip(early, late, strict=True)]
    print("resident bytes gained over 4,000 steps:", growth)
    assert max(growth) < 2 * 2**20
    assert [counts for _, counts in early] == [counts for _, counts in late]
