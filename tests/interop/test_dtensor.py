"""Sharded trees to and from DTensor, against torch's own placing of whole tensors."""

import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import fzero as fz
from fzero.interop.plain_nodes import in_own_nodes, in_plain_nodes
from tests.support.checks import assert_close, assert_equal
from tests.support.launcher import launch


def network():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 1))


def assert_all_pass(program, ranks):
    for outcome in launch(program, ranks, patience=200):
        if outcome is not None:
            raise outcome


@pytest.mark.long
def test_every_spec_and_placement_on_two_axes():
    def program(number):
        mesh, device_mesh = fz.Mesh(replica=2, data=2, device="cpu"), init_device_mesh("cpu", (2, 2))
        both = ("replica", "data")
        specs = [fz.P(), fz.P("data"), fz.P(None, "replica"), fz.P("data", "replica"), fz.P(both), fz.P(both[::-1])]
        wholes = [torch.randn(shape) for shape in [(6, 3), (1, 5), (8, 4), (0, 2)]]
        for spec, given in itertools.product(specs, [None, device_mesh]):
            dtensors = fz.to_dtensor(fz.shard(wholes, spec, mesh), given)
            for dtensor, whole in zip(dtensors, wholes, strict=True):
                expected = distribute_tensor(whole, dtensor.device_mesh, dtensor.placements, src_data_rank=None)
                assert_equal(dtensor.to_local().flatten(), expected.to_local().flatten())
            assert_equal(fz.unshard(fz.from_dtensor(dtensors, mesh)), wholes)
        for placements in itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2):
            dtensors = [distribute_tensor(x, device_mesh, placements, src_data_rank=None) for x in wholes[:3]]
            assert_equal(fz.unshard(fz.from_dtensor(dtensors, mesh)), wholes[:3])

        model = network()  # FSDP2 over tensor parallelism cuts in an order of its own
        named = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        fully_shard(parallelize_module(model, named["tp"], {"0": ColwiseParallel()}), mesh=named["dp"])
        assert_equal(fz.unshard(fz.from_dtensor(model.state_dict(), mesh)), network().state_dict())
        model.load_state_dict(fz.to_dtensor(fz.tree_map(torch.neg, fz.from_dtensor(model, mesh)), like=model))
        assert_equal([-x.full_tensor() for x in model.parameters()], list(network().parameters()))

    assert_all_pass(program, 4)


def entangled():
    """With a tie, a frozen layer and buffers."""
    model = network().extend([nn.Linear(1, 3), nn.BatchNorm1d(3).eval(), nn.Linear(3, 8)])
    model[7].weight, model[6].running_mean = model[0].weight, torch.randn(3)
    model[2].requires_grad_(False)
    return model


@pytest.mark.sweep(1)
@pytest.mark.parametrize("build", [network, entangled])
def test_training_moves_from_fsdp2_and_back(build):
    def program(number):
        mesh, fsdp, plain = fz.Mesh(device="cpu"), fully_shard(build()), build()
        x = torch.randn(6, 3)
        fsdp(x)  # which leaves the root's weights gathered
        with torch.device("meta"):
            _, apply = fz.functional(build())
        trainer = fz.zero(lambda params, x: apply(params, x).square().mean(), fz.optim.sgd(0.1), mesh, donate=True)
        state, _ = trainer.step(trainer.init(fz.from_dtensor(fsdp, mesh), donate=True), x)
        assert_equal(fsdp[0].weight.full_tensor(), plain[0].weight)
        for buffer in fsdp.buffers():
            buffer.zero_()
        fsdp.load_state_dict(fz.to_dtensor(state.params, like=fsdp))
        plain(x).square().mean().backward()
        torch.optim.SGD(plain.parameters(), 0.1).step()
        assert_close(fsdp(x), plain(x))
        with pytest.raises(fz.UsageError, match=r"0\.weight: missing"):
            fz.to_dtensor({"module": state.params}, like=fsdp)

    assert_all_pass(program, 3)


@pytest.mark.long
def test_torchs_distributed_checkpoint_moves_a_whole_state_to_other_ranks(tmp_path):
    def state_on(mesh, steps):
        """It has named tuples, empty and plain tuples, None, numbers, and keys that are not text."""
        params, apply = fz.functional(entangled())
        parts = {True: fz.optim.adamw(eps=1e-4), False: fz.optim.sgd(lambda count: 0.1 / (count + 1), 0.9)}
        optimizer = fz.optim.partition(parts, lambda path, leaf: leaf.ndim == 2)
        trainer = fz.zero(lambda params, x: apply(params, x).square().mean(), optimizer, mesh)
        state = trainer.init(params)
        for _ in range(steps):
            state, _ = trainer.step(state, torch.randn(6, 3))
        return state

    def save(number):
        dcp.save(fz.to_dtensor(state_on(fz.Mesh(device="cpu"), 1)), checkpoint_id=tmp_path)

    def load(number):
        mesh = fz.Mesh(device="cpu")
        fresh = state_on(mesh, 0)
        dcp.load(dtensors := fz.to_dtensor(fresh), checkpoint_id=tmp_path)
        assert dtensors.step == 1 and isinstance(dtensors.params["0.weight"], DTensor)
        loaded, expected, before, after = (
            fz.tree.flatten(fz.unshard(state))
            for state in (fz.from_dtensor(dtensors, mesh), state_on(mesh, 1), state_on(mesh, 0), fresh)
        )
        assert loaded.structure == expected.structure
        assert_close(loaded.leaves, expected.leaves)
        assert_equal(after.leaves, before.leaves)

    assert_all_pass(save, 3)
    assert_all_pass(load, 2)


def test_what_is_added_to_a_converted_tree_is_kept():
    plain = in_plain_nodes({"pair": (1, fz.State(2, (), 3)), "none": None})
    assert plain == {"pair": [1, {"params": 2, "opt_state": [], "step": 3, "loss_scale": None}], "none": None}
    plain["epoch"] = 4
    assert in_own_nodes(plain) == {"pair": (1, fz.State(2, (), 3)), "none": None, "epoch": 4}
    plain["pair"].append(5)
    assert in_own_nodes(plain)["pair"] == [1, fz.State(2, (), 3), 5]


def test_ties_marks_and_refusals():
    def program(number):
        mesh, device_mesh = fz.Mesh(device="cpu"), init_device_mesh("cpu", (2,))
        tied = torch.ones(3)
        tree = {"a": tied, "b": tied, "count": nn.Buffer(torch.ones(2)), "base": nn.Parameter(torch.ones(2), False)}
        back = fz.unshard(fz.from_dtensor(fz.to_dtensor(fz.shard(tree | {"step": 3}, fz.P("data"), mesh)), mesh))
        assert back["a"] is back["b"] and back["step"] == 3
        assert isinstance(back["count"], nn.Buffer) and isinstance(back["base"], nn.Parameter)
        with pytest.raises(fz.UsageError, match="placements that no spec describes"):
            fz.from_dtensor(DTensor.from_local(torch.ones(2), device_mesh, [Partial()]), mesh)
        with pytest.raises(fz.MismatchError, match="w differs between ranks"):
            fz.from_dtensor({"w": DTensor.from_local(torch.ones(2) * number, device_mesh, [Replicate()])}, mesh)
        with pytest.raises(fz.UsageError, match=r"from_dtensor"):
            fz.shard({"w": distribute_tensor(torch.ones(4), device_mesh, [Shard(0)])}, fz.P("data"), mesh)

    assert_all_pass(program, 2)
