"""What NCCL needs and Gloo would hide: see Note [NCCL] in fzero/runtime/backend/transport.py.

The equivalence property also runs half its cases on the strict backend.
"""

import math
import threading

import pytest
import torch
import torch.distributed as dist

import fzero as fz
from fzero.runtime.mesh import run
from fzero.runtime.rank import running_rank
from tests.support import models, strict_backend
from tests.support.checks import assert_gradients_match
from tests.support.meshes import each_rank, shared_mesh

pytestmark = pytest.mark.sweep


def layered(params, batch):
    return models.forward(params, batch["x"], fz.gathered(models.layer)).mean()


def launches_of(call, mesh):
    each_rank(mesh, strict_backend.report)
    call()
    reports = each_rank(mesh, strict_backend.report)
    strict_backend.assert_one_order(reports)
    return [name.removesuffix("_single").removesuffix("_tensor").removesuffix("_into") for name, _ in reports[0][0]]


def test_the_strict_backend_shows_a_result_that_is_read_too_early():
    def read_early(rank):
        rank.checker.barrier("a test")
        pending = rank.transport.all_reduce(tensor := torch.ones(1), ("data",))
        return tensor.isnan().item(), pending.wait().item()

    assert each_rank(shared_mesh(True, data=2), read_early) == [(True, 2.0)] * 2


def test_the_replay_shows_ranks_that_launch_in_different_orders():
    first, second = ("all_reduce", (0, 1)), ("broadcast", (0, 1))
    with pytest.raises(AssertionError, match="deadlock"):
        strict_backend.assert_one_order([([first, second], 0), ([second, first], 0)])


WIDE = 200  # a layer's gradients are then enough for a reduction of their own, and are packed into one


def second_step(params, batch, loss_fn=layered, **options):
    """The collectives of a step that knows the order."""
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh := shared_mesh(True, data=2), **options)
    state, _ = trainer.step(trainer.init(params), batch)
    return launches_of(lambda: trainer.step(state, batch), mesh)


def test_native_collectives_and_the_next_gather_before_each_reduction():
    # The last layer is still at hand when backward starts, and the first is not needed again.
    backward = ["all_gather", "reduce_scatter", "all_gather", *["reduce_scatter"] * 3]
    launches = second_step(models.mlp(4, WIDE), models.regression(width=WIDE))
    assert launches == [*["all_gather"] * 4, *backward, "all_reduce"]


@pytest.mark.parametrize(("layers_kept", "gathers"), [(0, 18), (2, 8), (4, 4), (math.inf, 4)])
def test_kept_weights_are_not_gathered_again(layers_kept, gathers):
    def loss_fn(weights, h):
        for weight in weights:
            h = fz.gathered(torch.matmul)(h, weight)
        return h.mean()

    weights, budget = list(torch.randn(4, 8, 8)), layers_kept * 8 * 8 * 8
    launches = second_step(weights, torch.randn(6, 8), loss_fn, microbatches=3, keep_gathered=budget)
    assert launches.count("all_gather") == gathers


@pytest.mark.long
def test_hundreds_of_small_leaves_travel_in_a_few_collectives(stage):
    def loss_fn(params, batch):
        return models.forward(params, batch["x"]).mean()

    params, batch = models.mlp(300), models.regression()
    assert len(second_step(params, batch, loss_fn, stage=stage)) < len(params) / 20
    assert_gradients_match(loss_fn, params, batch, shared_mesh(True, data=2), stage=stage)


def test_reductions_set_off_before_backward_ends(stage):
    def loss_fn(params, batch):
        before = len(running_rank("a test").launches)

        def at_the_end(grad):
            assert any("reduce" in name for name, _ in running_rank("a test").launches[before:])

        batch["x"].requires_grad_().register_hook(at_the_end)
        return layered(params, batch)

    assert second_step(models.mlp(4, WIDE), models.regression(width=WIDE), loss_fn, stage=stage)


@pytest.mark.parametrize("axes", [{"data": 3}, {"replica": 2, "data": 2}], ids=str)
def test_one_order_and_no_lost_handle_when_a_rank_leaves_a_window(axes, stage):
    def loss_fn(params, batch, what):
        last = fz.axis_index("data") == fz.axis_size("data") - 1
        h = fz.gathered(models.layer)(params["w0"], params["b0"], batch["x"])
        if last and what == "raise":
            raise ValueError(what)
        return h.mean() if last and what == "stop" else layered(params, {"x": h})

    def steps():
        for what in ("go", "stop", "go", "go"):
            trainer.step(state, models.regression(), what)
        with pytest.raises(fz.RankError, match="ValueError"):
            trainer.step(state, models.regression(), "raise")

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh := shared_mesh(True, **axes), stage=stage)
    state = trainer.init(models.mlp(4))
    assert launches_of(steps, mesh)


def weighted(params, batch):
    return fz.Loss(layered(params, batch), weight=(batch["y"] > 0).sum(), aux={"largest": batch["x"].max()})


def cross_entropy(params, batch):
    logits = models.forward(params, batch["x"])
    return 0.5 * torch.nn.functional.cross_entropy(logits, batch["y"].argmax(1), ignore_index=0)


@pytest.mark.parametrize("loss_fn", [layered, weighted, cross_entropy])
def test_a_step_makes_no_communicator_and_reads_the_device_once(stage, loss_fn):
    def watch(rank):
        rank.reads, rank.groups, read = [], dist.get_pg_count(), rank.transport.to_host
        rank.transport.to_host = lambda tensor: rank.reads.append(tensor.shape) or read(tensor)

    def stop(rank):
        del rank.transport.to_host
        return len(rank.reads), dist.get_pg_count() - rank.groups

    mesh = shared_mesh(True, replica=2, data=2)
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, stage=stage, clip_norm=1.0, microbatches=2)
    state = trainer.init(models.mlp())
    run(mesh, "a test", watch)
    trainer.step(state, models.regression())
    assert each_rank(mesh, stop) == [(1, 0)] * 4


def test_backward_runs_on_the_thread_of_forward(mesh):
    def loss_fn(params, batch):
        thread = threading.current_thread()
        assert not torch.autograd.is_multithreading_enabled()  # which is what moves it on CUDA
        (loss := layered(params, batch)).register_hook(lambda grad: grad * (threading.current_thread() is thread))
        return loss

    assert_gradients_match(loss_fn, models.mlp(), models.regression(), mesh, plain=layered)


@pytest.mark.long
def test_the_mesh_times_out_before_nccls_watchdog():
    def backend_timeout(rank):
        rank.transport.poll(iter([False, False, True]).__next__)
        return rank.transport.groups["data",]._get_backend(rank.device).options._timeout.total_seconds()

    mesh = fz.Mesh(data=2, device="cpu", timeout=1.5)
    assert min(each_rank(mesh, backend_timeout)) > 30
    with pytest.raises(fz.MeshError, match=r"timed out after 1\.5 s, waiting for data"):
        run(mesh, "a test", lambda rank: rank.transport.poll(lambda: False))  # as on an event that never fires
