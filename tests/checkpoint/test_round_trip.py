import collections
import dataclasses
import json
import math
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import fzero as fz
from fzero.checkpoint import files
from fzero.runtime.mesh import run
from tests.support import models, strategies
from tests.support.checks import assert_close, assert_equal
from tests.support.launcher import launch
from tests.support.meshes import each_rank, shared_mesh

pytestmark = pytest.mark.sweep

DTYPES = [torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


@given(st.data(), strategies.mesh_shapes, strategies.mesh_shapes, strategies.seeds)
def test_any_layout_loads_in_any_other(tmp_path_factory, data, first, second, seed):
    shapes = data.draw(st.lists(strategies.shapes, min_size=1, max_size=4))
    tree = [
        strategies.random_tensor(shape, data.draw(st.sampled_from(DTYPES)), seed + i) for i, shape in enumerate(shapes)
    ]

    def sharded(tree, axes):
        return fz.shard(tree, [data.draw(strategies.specs(x.ndim, axes)) for x in tree], shared_mesh(**axes))

    fz.save(folder := tmp_path_factory.mktemp("saved"), sharded(tree, first))
    like = sharded([x.to("meta") for x in tree], second)
    loaded = fz.load(folder, like)
    assert [x.spec for x in loaded] == [x.spec for x in like]
    assert_equal((fz.unshard(loaded), fz.load(folder)), (tree, tree))
    stored = [x for path in folder.glob("*.safetensors") for x in load_file(path).values()]
    assert sum(x.nbytes for x in stored) == sum(x.nbytes for x in tree)  # a copy is written once


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Position:
    epoch: int
    order: object


def test_json_values_containers_ties_and_marks(mesh, tmp_path):
    w = fz.shard(torch.ones(4), fz.P("data"), mesh)
    values = {"n": 2**70, 3: None, "f": [0.1, math.inf, -0.0], "s": "é\udc80", "t": (True, ()), "tensor": {"tensor": 0}}
    marked = {"frozen": nn.Parameter(torch.ones(2), requires_grad=False), "buffer": nn.Buffer(torch.ones(2))}
    tree = {
        "values": values,
        "point": Point(w, w),
        "at": Position(1, torch.arange(3)),
        "own": fz.local([1, 2]),
        **marked,
    }
    fz.save(tmp_path, tree | {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, "nan": math.nan})
    plain = fz.load(tmp_path)
    assert repr(plain["values"]) == repr(values) and math.isnan(plain["nan"]) and plain["own"] == [1, 2]
    assert plain["point"].x is plain["point"].y and (plain["a.b"], plain["a"]["b"]) == (1, 0)
    assert isinstance(plain["buffer"], nn.Buffer) and isinstance(plain["frozen"], nn.Parameter)
    alike = fz.load(tmp_path, tree | {"values": {"f": []}, "own": fz.local(None)})
    assert (type(alike["point"]), type(alike["at"]), alike["at"].epoch) == (Point, Position, 1)
    assert alike["point"].x is alike["point"].y and alike["values"] == {"f": values["f"]} and alike["own"] == [1, 2]


def test_what_cannot_be_saved_is_named_before_anything_is_written(mesh, tmp_path):
    w = fz.shard(torch.ones(4), fz.P("data"), mesh)
    for tree, message in [
        ({"w": w, "a": {1, 2}, "b": [Path()]}, "a: set\n  b.0: PosixPath"),
        ({"w": w, "m": torch.ones(2, device="meta")}, "m: .*no dense values"),
        ({"w": fz.shard(torch.ones(2, device="meta"), fz.P(), mesh)}, "abstract"),
    ]:
        with pytest.raises(fz.UsageError, match=message):
            fz.save(tmp_path / "new", tree)
    with pytest.raises(fz.UsageError, match="must be a path"):
        fz.save({"w": w}, tmp_path)
    assert os.listdir(tmp_path) == []


def dropping(params, batch):
    x = torch.nn.functional.dropout(batch["x"], 0.2).to(params["w0"].dtype)
    return (models.forward(params, x) - batch["y"]).square().mean()


def train(trainer, state, batches):
    for batch in batches:
        state, _ = trainer.step(state, batch)
    return state


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "precision", [None, fz.Precision("fp16", loss_scale=2.0**18, growth_interval=3)], ids=["f64", "fp16"]
)
@pytest.mark.parametrize("recipe", [fz.optim.adamw, fz.optim.muon, fz.optim.adafactor])
def test_a_resumed_run_is_bit_equal(mesh, tmp_path, recipe, precision):
    def trainer():
        return fz.zero(dropping, recipe(fz.optim.linear_schedule(0.1, 0, 9)), mesh, precision=precision, donate=True)

    params, batches = models.mlp(), [models.regression() for _ in range(8)]
    state = train(trainer(), trainer().init(params), batches[:5])
    saving = fz.save(tmp_path, state, background=True)
    unbroken = fz.unshard(train(trainer(), state, batches[5:]))
    saving.wait()
    abstract = trainer().init({name: leaf.to("meta") for name, leaf in params.items()})
    for loaded in (fz.load(tmp_path, abstract), fz.load(tmp_path)):
        resumed = fz.unshard(train(trainer(), loaded, batches[5:]))
        assert_equal(fz.tree.flatten(resumed).leaves, fz.tree.flatten(unbroken).leaves)


def test_from_4_ranks_at_stage_3_to_3_at_stage_1(tmp_path):
    def trainer(ranks, stage):
        optimizer = fz.optim.adamw(fz.optim.cosine_decay_schedule(0.1, 6), eps=1e-4)
        return fz.zero(models.mse, optimizer, shared_mesh(data=ranks), stage=stage)

    params, batches = models.mlp(), [models.regression() for _ in range(6)]
    state = train(trainer(4, 3), trainer(4, 3).init(params), batches[:3])
    fz.save(tmp_path, {"state": state._replace(loss_scale=(512.0, 7)), "position": fz.local(3)})
    loaded = fz.load(tmp_path, {"state": trainer(3, 1).init(params), "position": 0})
    assert loaded["state"].loss_scale == (512, 7)
    resumed = train(trainer(3, 1), loaded["state"], batches[loaded["position"] :])
    assert_close(fz.unshard(resumed[:3]), fz.unshard(train(trainer(4, 3), state, batches[3:])[:3]))


def test_odd_shapes_on_four_ranks(tmp_path):
    tree = [torch.randn(shape) for shape in [(), (1,), (0, 8), (5, 3)]]
    fz.save(tmp_path, sharded := fz.shard(tree, fz.partition(tree, mesh := shared_mesh(data=4)), mesh))
    assert_equal(fz.unshard(fz.load(tmp_path, sharded)), tree)


def bytes_read(rank=None):
    return psutil.Process().io_counters().read_chars


def test_a_rank_reads_only_what_it_needs(mesh, tmp_path):
    big = torch.randn(3 * 1024, 1024)
    fz.save(tmp_path, fz.shard({"params": big, "moments": big + 1}, fz.P("data"), shared_mesh(data=2)))
    like = {"params": fz.shard(big.to("meta"), fz.P("data"), mesh), "moments": None}
    before = each_rank(mesh, bytes_read)
    loaded = fz.load(tmp_path, like)
    read = [after - start for start, after in zip(before, each_rank(mesh, bytes_read), strict=True)]
    assert all(big.nbytes / 3 <= count < big.nbytes / 3 + 2.1 * files.CHUNK_BYTES for count in read)
    assert_equal(fz.unshard(loaded), {"params": big, "moments": None})


def test_export_weights_or_an_adapter_without_reading_the_moments(mesh, tmp_path):
    params = {"embed": (w := torch.randn(1024, 512)), "head": w, "lora_a": torch.randn(5, 2), "b": torch.randn(())}
    fz.save(tmp_path, {"state": fz.zero(print, fz.optim.adamw(), mesh).init(params)})
    before = bytes_read()
    fz.export(tmp_path, tmp_path / "all.safetensors", "state.params")
    fz.export(tmp_path, tmp_path / "adapter.safetensors", "state.params", only="lora_*")
    assert bytes_read() - before < 1.1 * w.nbytes
    assert_equal(load_file(tmp_path / "all.safetensors"), {k: v for k, v in params.items() if k != "head"})
    assert_equal(load_file(tmp_path / "adapter.safetensors"), {"lora_a": params["lora_a"]})
    assert_equal(fz.load(tmp_path, {"state": {"params": ...}}), {"state": {"params": params}})
    with pytest.raises(fz.CheckpointError, match="will not be overwritten"):
        fz.export(tmp_path, tmp_path / "all.safetensors")
    with pytest.raises(fz.UsageError, match="no tensor under 'weights'"):
        fz.export(tmp_path, tmp_path / "other.safetensors", "weights")


def slow_disk(rank):
    write = files.write_tensors
    files.write_tensors = lambda *args: (time.sleep(1), write(*args))


def test_ctrl_c_waits_for_the_end_of_a_save(tmp_path):
    with fz.Mesh(data=2, device="cpu") as mesh:
        run(mesh, "a test", slow_disk)
        trainer = fz.zero(lambda w, x: w.sum(), fz.optim.adamw(), mesh, donate=True)
        state = trainer.init(torch.ones(4))
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            fz.save(tmp_path, state)
        signal.signal(signal.SIGINT, previous)
        trainer.step(state, torch.ones(2))
    assert fz.load(tmp_path).params.tolist() == [1, 1, 1, 1]


def test_a_background_save_returns_first_and_outlasts_close(tmp_path):
    with fz.Mesh(data=2, device="cpu") as mesh:
        run(mesh, "a test", slow_disk)
        saving = fz.save(tmp_path, fz.shard(torch.arange(4), fz.P("data"), mesh), background=True)
        assert not (tmp_path / "manifest.json").exists()
    saving.wait()
    assert fz.load(tmp_path).tolist() == [0, 1, 2, 3]


def test_the_version_1_checkpoint_opens_and_trains(mesh):
    """Written by fzero 0.1 on 2 ranks at stage 3, after one step of this loss. It must never be written again."""
    folder = Path(__file__).parent / "version_1"
    assert json.loads((folder / "manifest.json").read_text())["version"] == 1
    plain = fz.load(folder)
    state, params = plain["state"], plain["state"].params
    assert (plain["position"], plain["note"], state.step, state.loss_scale) == (7, ["é", math.inf], 1, (8.0, 1, 0))
    assert params["embed"] is params["head"] and isinstance(params["count"], nn.Buffer) and params["count"] == 1
    assert_equal(params["embed"], torch.arange(15, dtype=torch.float32).view(5, 3) - 0.5)
    assert_equal(
        (state.opt_state.mu["embed"], params["base"].data), (torch.full((5, 3), 0.5).float(), torch.ones(3).bfloat16())
    )

    optimizer = fz.optim.adamw(0.5, betas=(0.5, 0.75), eps=0, weight_decay=0)
    trainer = fz.zero(lambda p, x: p["embed"].float().sum(), optimizer, mesh, precision="fp16")
    resumed, _ = trainer.step(fz.load(folder, {"state": trainer.init(params)})["state"], torch.ones(2))
    torch.testing.assert_close(fz.unshard(resumed.params["head"]), params["embed"] - 0.5)


def test_a_state_that_torch_saved_with_the_first_release_opens():
    """A pickle names each record's module, so those must not move. The file must never be written again."""
    saved = torch.load(Path(__file__).parent / "torch_save_0_1.pt", weights_only=False)
    state, options = saved["state"], saved["options"]
    assert isinstance(state, fz.State) and (state.step, state.loss_scale) == (1, (4.0, 1, 0))
    assert type(state.opt_state) is type(fz.optim.adamw().init(state.params))
    assert isinstance(saved["metrics"], fz.Metrics) and saved["metrics"].loss == 1.5
    assert options["precision"] == fz.Precision("fp16", loss_scale=4.0)
    assert (options["offload"], options["quantize"]) == (fz.Offload("cpu"), fz.Quantize())


def test_local_values_on_another_number_of_processes(tmp_path):
    def program(number):
        w = fz.shard(torch.ones(2), fz.P(), fz.Mesh(device="cpu"))
        fz.save(tmp_path, {"w": w, "same": fz.local(5), "own": fz.local(number)})

    assert launch(program, 2) == [None, None]
    assert fz.load(tmp_path, {"same": 0, "own": ...}) == {"same": 5, "own": [0, 1]}
    with pytest.raises(fz.CheckpointError, match="own: 2 processes saved their own"):
        fz.load(tmp_path, {"own": 0})


def test_whatever_uses_a_folder_waits_for_a_background_save_to_it(mesh, tmp_path):
    def start(number):
        fz.save(tmp_path, {"x": fz.shard(torch.full((10**6,), number), fz.P("data"), mesh)}, background=True)

    start(1)
    assert fz.load(tmp_path)["x"][0] == 1
    start(2)
    fz.export(tmp_path, tmp_path / "out.safetensors")
    assert load_file(tmp_path / "out.safetensors")["x"][0] == 2
    start(3)
    fz.save(tmp_path, {"x": 4})
    assert fz.load(tmp_path) == {"x": 4}


def test_ties_marks_and_lengths_are_those_of_like(mesh, tmp_path):
    fz.save(tmp_path, {"both": [w := torch.ones(3), w], "a.b": torch.ones(1), "a": {"b": torch.zeros(1)}})
    like = fz.shard([w, nn.Parameter(w.clone(), requires_grad=False)], fz.P("data"), mesh)
    loaded = fz.unshard(fz.load(tmp_path, {"both": like})["both"])
    assert [type(leaf) for leaf in loaded] == [torch.Tensor, nn.Parameter]
    with pytest.raises(fz.CheckpointError, match="both: has 1 items, and the checkpoint 2"):
        fz.load(tmp_path, {"both": like[:1]})
    with pytest.raises(fz.UsageError, match="one dotted name"):
        fz.export(tmp_path, tmp_path / "out.safetensors")
