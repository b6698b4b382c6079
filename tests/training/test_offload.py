"""Offload. Its results are in the equivalence property too; here are its bits, memory, files and failures."""

import contextlib
import copy
import functools
import gc
import os
import platform
import resource
import signal
import threading

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.sharding import offload as offloading
from fzero.sharding import swap_file
from tests.support import models
from tests.support.checks import assert_equal
from tests.support.launcher import launch
from tests.support.memory import peak_growth
from tests.support.meshes import bucket_bytes, each_rank, shared_mesh
from tests.support.storages import bytes_in_tensors

pytestmark = pytest.mark.sweep

OPTIMIZERS = {"adamw": fz.optim.adamw(0.1), "momentum": fz.optim.sgd(0.1, 0.9), "muon": fz.optim.muon()}


layered = functools.partial(models.mse, layer=fz.gathered(models.layer))


def trained(trainer, state, steps=2):
    for step in range(steps):
        torch.manual_seed(step)
        state, _ = trainer.step(state, models.regression(7, state.params["b0"].shape[0]))
    return state


def places(tree):
    return {
        repr(x).rpartition(")")[0].rpartition(")")[2] for x in fz.tree.flatten(tree).leaves if isinstance(x, fz.Sharded)
    }


def scratch_sizes(mesh, folder):
    """Of each rank's open files in `folder`."""

    def sizes(rank):
        links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
        return [os.stat(link).st_size for link in links if os.path.realpath(link).startswith(str(folder))]

    return each_rank(mesh, sizes)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_bits_are_those_without_offload(tmp_path, stage, ranks, optimizer):
    mesh, params, results = shared_mesh(data=ranks), models.mlp(3), []
    for offload in (None, "cpu", fz.Offload(tmp_path, tmp_path)):
        trainer = fz.zero(layered, OPTIMIZERS[optimizer], mesh, stage=stage, microbatches=2, offload=offload)
        with bucket_bytes(mesh, 64):
            state = trained(trainer, trainer.init(params))
        results.append(fz.tree.flatten(fz.unshard(state)).leaves)
        assert_equal(results[-1], results[0])
    assert places(state) == {", on disk"}


def test_a_state_moves_to_the_home_of_the_trainer_that_steps_it(mesh, tmp_path):
    options = [None, fz.Offload(tmp_path, "cpu"), "cpu", None]
    trainers = [fz.zero(layered, fz.optim.adamw(), mesh, frozen=["b1"], offload=offload) for offload in options]
    state, seen = trainers[0].init(params := models.mlp()), []
    for trainer in trainers[1:]:
        state = trained(trainer, state, 1)
        seen.append((*places(state.params), *places(state.opt_state)))
    assert seen == [(", in host memory", ", on disk"), ("", ", in host memory"), ("", "")]
    expected = trainers[0].init(params)
    for _ in range(3):
        expected = trained(trainers[0], expected, 1)
    assert_equal(fz.unshard(state.params), fz.unshard(expected.params))


@pytest.mark.sweep(1)
@pytest.mark.parametrize("home", ["cpu", "folder"])
def test_a_background_save_outlasts_donation_and_loads_to_the_same_home(mesh, tmp_path, home):
    home = tmp_path / "scratch" if home == "folder" else home
    trainer = fz.zero(layered, fz.optim.adamw(0.1), mesh, offload=fz.Offload(home, home), donate=True)
    state = trained(trainer, trainer.init(params := models.mlp()))
    expected, saving = fz.unshard(state), fz.save(tmp_path / "saved", state, background=True)
    later = trained(trainer, state)
    saving.wait()
    loaded = fz.load(tmp_path / "saved", like=trainer.init({name: x.to("meta") for name, x in params.items()}))
    assert places(loaded) == places(later) != {""}
    assert_equal(fz.unshard(loaded[:3]), expected[:3])
    assert_equal(fz.unshard(trained(trainer, loaded)[:3]), fz.unshard(later[:3]))


@contextlib.contextmanager
def full_disk(mesh, ranks, room):
    """For `ranks`, no file may grow past `room` bytes."""

    def limit(rank, room):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room if rank.index in ranks else -1, -1))

    each_rank(mesh, limit, room)
    try:
        yield
    finally:
        each_rank(mesh, limit, -1)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("room", [1.0, 1.2, 1.7], ids=["at once", "in backward", "in the update"])
def test_a_full_disk_is_an_error_that_leaves_the_old_state_whole(mesh, tmp_path, optimizer, room):
    trainer = fz.zero(layered, OPTIMIZERS[optimizer], mesh, offload=fz.Offload(tmp_path, tmp_path))
    state = trainer.init(models.mlp(3, 30))
    before, used = fz.unshard(state), scratch_sizes(mesh, tmp_path)
    message = f"On rank 1: Cannot offload to {tmp_path}: File too large. Make room"
    with full_disk(mesh, [1], int(room * used[1][0])), pytest.raises(fz.CheckpointError, match=message):
        trained(trainer, state, 1)
    assert_equal(fz.unshard(state[:3]), before[:3])
    plain = fz.zero(layered, OPTIMIZERS[optimizer], mesh)
    assert_equal(fz.unshard(trained(trainer, state)[:3]), fz.unshard(trained(plain, before)[:3]))


PLANNED = OPTIMIZERS | {"lamb": fz.optim.lamb(), "averaged": fz.optim.chain(fz.optim.adamw(), fz.optim.params_ema(0.9))}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("optimizer", PLANNED)
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("both", [False, True], ids=["optimizer", "both"])
def test_the_room_that_plan_gives_is_enough_and_half_of_it_is_not(tmp_path, optimizer, donate, both):
    mesh, params = shared_mesh(data=2), models.mlp(8, 30)
    options = {"offload": fz.Offload(tmp_path, tmp_path if both else None), "donate": donate}
    room = fz.plan(params, PLANNED[optimizer], ranks=mesh, **options).offloaded_bytes[str(tmp_path)]
    trainer = fz.zero(layered, PLANNED[optimizer], mesh, **options)
    with bucket_bytes(mesh, 64):
        with full_disk(mesh, [0], int(1.15 * room)):  # a layer of the eight may be in flight
            assert trained(trainer, trainer.init(params), 1).step == 1
        with full_disk(mesh, [0], room // 2), pytest.raises(fz.CheckpointError, match="Make room"):
            trained(trainer, trainer.init(params), 1)


def test_a_donating_step_reserves_room_only_for_copies_that_still_exist(tmp_path):
    mesh, params, optimizer = shared_mesh(data=2), models.mlp(8, 30), fz.optim.adamw()
    options = {"offload": fz.Offload(tmp_path, tmp_path), "donate": True}
    room = int(1.15 * fz.plan(params, optimizer, ranks=mesh, **options).offloaded_bytes[str(tmp_path)])
    trainer = fz.zero(layered, optimizer, mesh, **options)
    state = trainer.init(params)
    fz.save(tmp_path / "saved", state, background=True).wait()
    kept = copy.deepcopy(state)
    with bucket_bytes(mesh, 64), full_disk(mesh, [0], room):
        with pytest.raises(fz.CheckpointError, match="Make room"):
            trained(trainer, state, 1)
        del kept
        assert trained(trainer, state, 1).step == 1


@pytest.mark.parametrize("folder", ["file", "file/scratch"])
def test_a_folder_that_cannot_be_made(mesh, tmp_path, folder):
    (tmp_path / "file").touch()
    trainer = fz.zero(layered, fz.optim.adamw(), mesh, offload=fz.Offload(tmp_path / folder))
    with pytest.raises(fz.CheckpointError, match=f"Cannot offload to .*{folder}: Not a directory. Choose a folder"):
        trainer.init(models.mlp())


def test_an_elementwise_optimizer_that_combines_parameters_is_told_of_the_turns(mesh):
    shared = fz.optim.Transform(lambda p: (), lambda g, state, p: ([-(g[0] + g[1])] * 2, state), elementwise=True)
    trainer = fz.zero(lambda p, x: p[0].sum() + p[1].sum(), shared, mesh, offload="cpu")
    with bucket_bytes(mesh, 64), pytest.raises(fz.UsageError, match="a few leaves at a time"):
        trainer.step(trainer.init([torch.ones(9, 9), torch.ones(9, 9)]), torch.ones(3))


@pytest.mark.long
def test_scratch_has_no_name_does_not_grow_and_goes_with_its_state(mesh, tmp_path):
    trainer = fz.zero(layered, fz.optim.adamw(), mesh, offload=fz.Offload(tmp_path, tmp_path), donate=True)
    state = trained(trainer, trainer.init(params := models.mlp(4, 60)), 10)
    share = sum(x.nbytes for x in params.values()) / 3
    assert all(3 * share <= size <= 5 * share for (size,) in scratch_sizes(mesh, tmp_path))
    assert list(tmp_path.iterdir()) == []
    del state
    assert scratch_sizes(mesh, tmp_path) == [[]] * 3


def test_a_forked_child_that_drops_the_state_does_no_harm(tmp_path):
    def program(number):
        mesh = fz.Mesh(device="cpu")
        state = fz.zero(layered, fz.optim.sgd(), mesh, offload=fz.Offload(params=tmp_path)).init(params := models.mlp())
        if not (child := os.fork()):  # as a data loader's does
            del state
            gc.collect()
            os._exit(0)
        os.waitpid(child, 0)
        assert_equal(fz.unshard(state.params), params)

    assert launch(program, 1) == [None]


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["adamw", "momentum"])
def test_a_rank_never_holds_more_than_a_few_layers(tmp_path, optimizer):
    """From the model's birth on, measured whenever a block leaves for the disk."""
    mesh, layers, width = shared_mesh(data=2), 24, 200
    offload, layer_bytes = fz.Offload(tmp_path, tmp_path), 8 * width**2

    def watch(rank):
        real, rank.peak, idle = offloading._InFolder.__init__, 0, bytes_in_tensors()

        def noting(self, *arguments):
            real(self, *arguments)
            if self.nbytes > width * 8 and torch.randint(12, (), generator=sample) == 0:
                rank.peak = max(rank.peak, bytes_in_tensors() - idle)

        def stop():
            offloading._InFolder.__init__, offloading.UNWRITTEN_BYTES = real, usual
            return rank.peak

        sample, usual = torch.Generator().manual_seed(0), offloading.UNWRITTEN_BYTES
        offloading._InFolder.__init__, offloading.UNWRITTEN_BYTES, rank.stop = noting, layer_bytes, stop

    each_rank(mesh, watch)
    try:
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))
        with bucket_bytes(mesh, layer_bytes):
            params, apply = fz.functional(model, mesh, offload=offload)
            trainer = fz.zero(
                lambda p, x: apply(p, x).mean(), OPTIMIZERS[optimizer], mesh, offload=offload, donate=True
            )
            state = trainer.init(params, donate=True)
            for _ in range(2):
                state, _ = trainer.step(state, torch.ones(2, width))
    finally:
        peaks = each_rank(mesh, lambda rank: rank.stop())
    assert layer_bytes < max(peaks) < 9 * layer_bytes  # its share of the weights alone is 12


@pytest.mark.long
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heap")
def test_what_a_rank_streams_does_not_stay_resident(tmp_path):
    def train(depth):
        model = nn.Sequential(*(nn.Linear(512, 512, device="meta") for _ in range(depth)))
        params, apply = fz.functional(model, mesh, offload=offload)
        trainer = fz.zero(lambda p, x: apply(p, x).mean(), fz.optim.adamw(), mesh, offload=offload, donate=True)
        trainer.step(trainer.init(params, donate=True), torch.ones(1, 512))

    with fz.Mesh(data=1, device="cpu") as mesh:
        offload = fz.Offload(tmp_path, tmp_path)
        train(2)  # which imports all that is needed
        assert peak_growth(mesh, lambda: train(200))[1] < 150e6  # of 1,700 MB


def test_a_model_that_is_born_offloaded_has_the_same_values(mesh, tmp_path):
    model = nn.Sequential(nn.Linear(4, 5, device="meta"), nn.BatchNorm1d(5, device="meta"), nn.Linear(5, 2))
    params, _ = fz.functional(model, mesh, offload=fz.Offload(params=tmp_path))
    assert places(params) == {", on disk"}
    assert_equal(fz.unshard(params), fz.unshard(fz.functional(model, mesh)[0]))


def test_the_disk_works_while_the_rank_computes(tmp_path):
    """No read or write is on the rank's own thread, and a layer's read is asked for before the one before it runs."""
    mesh = shared_mesh(data=2)

    def loss_fn(params, batch):
        def layer(w, b, h):
            swap_file.log.append("layer")
            return models.layer(w, b, h)

        return models.forward(params, batch["x"], fz.gathered(layer)).mean()

    def watch(rank):
        patched = [(offloading._InFolder, "start_loading"), (swap_file.Extent, "read"), (swap_file.Extent, "write")]
        for cls, name in patched:
            real = getattr(cls, name)

            def logging(self, *arguments, name=name, real=real):
                if threading.current_thread() is threading.main_thread():
                    swap_file.log.append(name)
                return real(self, *arguments)

            rank.undo.callback(setattr, cls, name, real)
            setattr(cls, name, logging)
        swap_file.log.clear()

    each_rank(mesh, lambda rank: (setattr(swap_file, "log", []), setattr(rank, "undo", contextlib.ExitStack())))
    trainer = fz.zero(loss_fn, fz.optim.adamw(), mesh, offload=fz.Offload(tmp_path, tmp_path))
    state = trained(trainer, trainer.init(models.mlp(6, 200)), 1)
    each_rank(mesh, watch)
    trained(trainer, state, 1)
    for log in each_rank(mesh, lambda rank: rank.undo.close() or vars(swap_file).pop("log")):
        assert set(log) == {"layer", "start_loading"}
        loads = [log[:at].count("start_loading") for at, name in enumerate(log) if name == "layer"]
        assert all(count >= 2 * (number + 2) for number, count in enumerate(loads[:4]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda mesh: fz.Offload("nvme"), 'If .nvme. is a folder, write "./nvme"'),
        (lambda mesh: fz.Offload("a\0b"), "optimizer must be None"),
        (lambda mesh: fz.Offload("~no-such-user/x"), "no such home"),
        (lambda mesh: fz.Offload(params=True), "params must be None"),
        (lambda mesh: fz.zero(layered, fz.optim.sgd(), mesh, offload="/scratch"), r"or a fz.Offload\("),
        (lambda mesh: fz.functional(nn.Linear(1, 1), offload="cpu"), "need a mesh"),
    ],
)
def test_bad_input(mesh, make, message):
    with pytest.raises(fz.UsageError, match=message):
        make(mesh)
