"""A failed allocation, or a full scratch disk, is an error on all ranks that leaves the mesh and the state."""

import itertools
import resource
import time
import weakref

import psutil
import pytest
import torch

import fzero as fz
from fzero.comm import bucketing
from fzero.runtime.rank import running_rank
from tests.support import allocator, models, reference
from tests.support.checks import assert_close, assert_equal
from tests.support.launcher import launch
from tests.support.meshes import each_rank, shared_mesh


def layered(params, batch):
    return (models.forward(params, batch["x"], fz.gathered(models.layer)) - batch["y"]).square().mean()


def fail_everywhere(mesh, stride, **options):
    """Fail each `stride`th allocation on the last rank in turn. Returns the errors that cost the state, and a count."""
    params, batch, last = models.mlp(3), models.regression(), mesh.size - 1
    trainer = fz.zero(layered, fz.optim.adamw(0.1), mesh, **options)

    def start():
        return trainer.step(trainer.init(params), batch)[0]

    expected, state, lost = fz.unshard(trainer.step(start(), batch)[0]), start(), []
    before = fz.unshard(state)
    for tries in itertools.count():
        each_rank(mesh, lambda rank, n: rank.index == last and allocator.fail_allocation(n), tries * stride)
        began = time.monotonic()
        try:
            after, _ = trainer.step(state, batch)
        except fz.OutOfMemoryError as error:
            assert f"On rank {last}: Ran out of memory" in str(error) and "microbatches=" in str(error)
            assert time.monotonic() - began < 10
            if "the donated state is lost" in str(error):
                state, lost = start(), [*lost, str(error)]
            assert_equal(fz.unshard(state), before)
        else:
            each_rank(mesh, lambda rank: allocator.stop_failing())
            assert_equal(fz.unshard(after), expected)
            return lost, tries


@pytest.mark.sweep(1)
@pytest.mark.parametrize("strict", [False, True], ids=["gloo", "as on nccl"])
@pytest.mark.parametrize("axes", [{"data": 2}, {"replica": 2, "data": 2}], ids=str)
def test_every_fifth_allocation_of_a_step_fails(axes, stage, strict):
    lost, tries = fail_everywhere(shared_mesh(strict, **axes), stride=5, stage=stage)
    assert not lost and tries > 3


@pytest.mark.long
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hpz": True, "microbatches": 2},
        {"offload": "cpu", "stage": 1},
        {"precision": "bf16", "microbatches": 2},
        {"quantize": fz.Quantize("int8", "int8")},
    ],
    ids=str,
)
def test_each_allocation_of_a_step_fails(options):
    lost, tries = fail_everywhere(shared_mesh(replica=2, data=2), stride=1, **options)
    assert not lost and tries > 30


@pytest.mark.long
def test_each_allocation_of_a_launched_step_fails():
    outcomes = launch(lambda number: fail_everywhere(fz.Mesh(device="cpu"), stride=1), 3, patience=200)
    assert outcomes == [([], outcomes[0][1])] * 3


@pytest.mark.long
def test_a_donated_state_is_kept_or_said_to_be_lost():
    lost, tries = fail_everywhere(shared_mesh(data=2), stride=1, donate=True)
    # The stand-in fails even the kernel's few scalars, just after granting the room for them.
    assert tries > 30 and all("kernels/adamw.py" in message for message in lost)


def limit_memory(rank, spare):
    used = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used + spare if spare and rank.index else -1, -1))


@pytest.mark.long
@pytest.mark.parametrize("spare", [2, 30])
def test_a_gather_that_really_does_not_fit(spare):
    with fz.Mesh(data=2, device="cpu") as mesh:
        trainer = fz.zero(lambda w, x: (x @ w).mean(), fz.optim.sgd(1.0), mesh)
        state = trainer.init(torch.zeros(4000, 4000))
        each_rank(mesh, limit_memory, spare * 2**20)
        with pytest.raises(torch.OutOfMemoryError, match=r"(?s)On rank 1: Ran out of memory.*donate=True.*bf16"):
            trainer.step(state, torch.ones(2, 4000))
        each_rank(mesh, limit_memory, None)
        assert fz.unshard(trainer.step(state, torch.ones(2, 4000))[0].params).unique().tolist() == [-1 / 4000]


def test_results_that_do_not_fit_on_one_host():
    with fz.Mesh(data=2, device="cpu") as mesh:
        each_rank(mesh, limit_memory, 60 * 2**20)
        with pytest.raises(fz.OutOfMemoryError, match="all ranks' results"):
            each_rank(mesh, lambda rank: bytes(2**25 * (rank.index == 0)))
        assert each_rank(mesh, lambda rank: rank.index) == [0, 1]


def test_the_activations_are_freed_before_the_rest_of_a_window_is_served():
    def loss_fn(params, batch, fails):
        rank, h = running_rank("a test"), fz.gathered(models.layer)(params["w0"], params["b0"], batch["x"])
        if fails and rank.index == 1:
            activation, gather = weakref.ref(h), bucketing.gather
            rank.groups_before = rank.transport.groups

            def gather_within_a_budget(*args):
                if activation() is not None:
                    raise torch.OutOfMemoryError("again")
                return gather(*args)

            bucketing.gather = gather_within_a_budget
            rank.cleanup.callback(setattr, bucketing, "gather", gather)
            raise torch.OutOfMemoryError("the first")
        return layered(params, batch | {"x": h})

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh := shared_mesh(data=2))
    state, _ = trainer.step(trainer.init(models.mlp(6)), models.regression(), False)
    with pytest.raises(fz.OutOfMemoryError, match="the first"):
        trainer.step(state, models.regression(), True)
    assert each_rank(mesh, lambda rank: vars(rank).pop("groups_before", None) is rank.transport.groups)[1]


def test_per_example_grads_does_not_hide_it(mesh):
    def loss_fn(w, x):
        if torch._C._are_functorch_transforms_active():
            torch.empty(2**60, dtype=torch.uint8)
        return (w * x).sum()

    with pytest.raises(fz.OutOfMemoryError, match=r"(?s)out of memory.*microbatches="):
        fz.per_example_grads(loss_fn)(fz.shard(torch.ones(2), fz.P("data"), mesh), torch.ones(6, 2))


def test_a_loss_cannot_catch_a_failed_gather_and_go_on(mesh):
    def loss_fn(w, x):
        if fz.axis_index("data") == 1:
            allocator.fail_allocation(0)
        try:
            return (x @ w).mean()
        except RuntimeError:
            return x.sum() * 0

    with pytest.raises(fz.OutOfMemoryError, match="On rank 1"):
        fz.value_and_grad(loss_fn)(fz.shard(torch.ones(3, 3), fz.P("data"), mesh), torch.ones(3, 3))


@pytest.mark.long
def test_a_donating_update_that_would_not_fit_does_not_begin(tmp_path):
    with fz.Mesh(data=2, device="cpu") as mesh:
        offload = fz.Offload(optimizer=tmp_path, params=tmp_path)
        trainer = fz.zero(lambda w, x: w.sum(), fz.optim.adamw(), mesh, offload=offload, donate=True)
        state, grads = trainer.init(torch.ones(4000, 2000)), torch.ones(4000, 2000)  # 32 MB a block, and 4 are loaded
        grads = fz.shard(grads, fz.P("data"), mesh)
        each_rank(mesh, limit_memory, 100 * 2**20)
        with pytest.raises(fz.OutOfMemoryError) as caught:
            trainer.apply_gradients(state, grads)
        each_rank(mesh, limit_memory, None)
        assert "is lost" not in str(caught.value) and fz.unshard(state.params).unique().tolist() == [1]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("optimizer", [fz.optim.adamw(0.1), fz.optim.sgd(0.1, momentum=0.9)], ids=["adamw", "sgd"])
@pytest.mark.parametrize("homes", [("cpu", "disk"), ("disk", None), ("disk", "disk")], ids=str)
def test_a_full_scratch_disk_keeps_a_donated_state(tmp_path, optimizer, homes):
    def limit(rank, size):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size if rank.index else -1, -1))

    params, batch = models.mlp(), models.regression()
    with fz.Mesh(data=2, device="cpu") as mesh:
        offload = fz.Offload(*(tmp_path if home == "disk" else home for home in homes))
        trainer = fz.zero(models.mse, optimizer, mesh, offload=offload, donate=True)
        state = trainer.init(params)
        each_rank(mesh, limit, 0)
        with pytest.raises(fz.CheckpointError, match=r"On rank 1: Cannot offload.*Make room") as caught:
            trainer.step(state, batch)
        each_rank(mesh, limit, -1)
        assert "is lost" not in str(caught.value)
        assert_equal(fz.unshard(state.params), params)
        expected = reference.mean_loss_and_gradients(models.mse, params, batch, 1)[1]
        assert_close(fz.unshard(trainer.gradients(state, batch)[2]), expected)
