"""A trace's counts, against the paper's formulas, live storages and the network interface."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import fzero as fz
from fzero.runtime.backend.recorder import Recorder
from tests.support import models
from tests.support.meshes import each_rank, shared_mesh
from tests.support.processes import ROOT
from tests.support.storages import peaks_of


def layered(params, batch):
    return models.forward(params, batch["x"], fz.gathered(models.layer)).mean()


def stepper(mesh, width=6, **options):
    trainer = fz.zero(layered, fz.optim.sgd(), mesh, **options)
    state, batch = trainer.init(models.mlp(4, width)), models.regression(width=width)
    return lambda: trainer.step(state, batch)


def test_events_name_their_leaves_bytes_rank_and_call(mesh):
    step = stepper(mesh)
    with fz.trace(mesh) as trace:
        step()
    for rank in range(3):
        events = [event for event in trace.events if event.rank == rank]
        forward = [("all_gather", (f"b{i}", f"w{i}"), 2 * (2 + 12) * 8) for i in range(4)]
        assert [event[:3] for event in events[:4]] == forward
        (reduced,) = (event for event in events if event.kind == "reduce_scatter")
        assert (set(reduced.leaves), reduced.bytes) == (set(models.mlp(4)), 4 * 2 * 14 * 8)
        assert (events[-1].kind, events[-1].leaves) == ("all_reduce", ())
        assert all((e.call, e.axes) == ("trainer.step", ("data",)) and 0 < e.waited <= e.time for e in events)
        assert [event.start for event in events] == sorted(event.start for event in events)
        assert trace.bytes_sent == sum(event.bytes for event in events)
    assert trace.headers and [gathered[-1][1] for gathered in trace.gathered] == [0] * 3


def test_explicit_collectives_are_named_by_their_operands_even_in_a_step(mesh):
    def loss_fn(params, x):
        return fz.psum({"total": x.sum()}, "data")["total"] * params["w"].sum()

    with fz.trace(mesh) as trace:
        fz.value_and_grad(loss_fn)(fz.shard({"w": torch.ones(3)}, fz.P("data"), mesh), torch.ones(3))
    named = [event[:2] for event in trace.events if event.rank == 0 and event.leaves]
    assert named == [("all_reduce", ("x.total",)), ("all_gather", ("w",)), ("reduce_scatter", ("w",))]


@pytest.mark.sweep(1)
@pytest.mark.parametrize("options", [{"stage": 0}, {"stage": 2}, {}, {"keep_gathered": 3 * 8 * 257**2}], ids=str)
def test_peak_gathered_bytes_are_those_of_live_storages(options):
    step = stepper(mesh := shared_mesh(True, data=2), 257, **options)
    with fz.trace(mesh) as trace:
        counted = peaks_of(step, mesh) if options.get("stage") != 0 else (step(), {"gathered": 0})[1]
    assert trace.peak_gathered_bytes == pytest.approx(
        counted["gathered"], rel=0.005
    )  # it also sees the biases unpacked


PROGRAM = """
import psutil, torch, fzero as fz
from tests.support import models

def sent():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

mesh, batch = fz.Mesh(data=3, device="cpu"), models.regression(6, 900)
params = fz.shard(models.mlp(3, 900), fz.P("data"), mesh)
calls = [lambda: fz.per_example_grads(models.mse)(params, batch)]
spread = fz.shard_map(lambda p: fz.broadcast(p, "data"), mesh, in_specs=fz.P("data"), out_specs=fz.P())
calls.append(lambda: spread(params))
for stage in range(4):
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh, stage=stage)
    calls.append(lambda trainer=trainer, state=trainer.init(params): trainer.step(state, batch))
for call in calls:
    with fz.trace(mesh) as trace:
        before = sent()
        call()
        after = sent()
    print((after - before) / sum(event.bytes for event in trace.events))
"""


@pytest.mark.long
def test_bytes_sent_are_those_of_the_network_interface():
    """In a network namespace of its own where there can be one, so that other programs' traffic does not count."""
    isolate = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    is_isolated = shutil.which("unshare") and subprocess.run([*isolate, "true"], capture_output=True).returncode == 0
    command = [*(isolate if is_isolated else []), sys.executable, "-c", PROGRAM]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert list(map(float, output.split())) == pytest.approx([1.01] * 6, abs=0.01)


def test_it_changes_no_result_and_leaves_nothing_running(mesh):
    step = stepper(mesh)
    with fz.trace(mesh):
        traced = step()[1]
    assert step()[1] == traced

    def forbid(rank, forbidden):
        rank.real = getattr(rank, "real", dict(vars(Recorder)))
        for name in ("launch", "hold", "begin"):
            setattr(Recorder, name, None if forbidden else rank.real[name])

    each_rank(mesh, forbid, True)
    try:
        assert step()[1] == traced
    finally:
        each_rank(mesh, forbid, False)


def test_ranges_show_in_the_profiler(mesh, tmp_path):
    step = stepper(mesh)
    with torch.profiler.profile() as profiler, fz.trace(mesh, profile=tmp_path / "ranks"):
        step()
    assert "fzero: trainer.step" in {event.name for event in profiler.events()}
    for rank in range(3):
        names = {
            event["name"] for event in json.loads((tmp_path / f"ranks/rank{rank}.json").read_text())["traceEvents"]
        }
        assert {"fzero: trainer.step", "fzero.all_gather b0, w0", "fzero.header", "aten::mm"} <= names


def test_the_table_and_the_plot(mesh):
    step = stepper(mesh)
    with fz.trace(mesh) as trace:
        step()
    assert [line.split()[:3] for line in str(trace).splitlines() if "all_gather" in line] == [
        ["trainer.step", "all_gather", "6"]
    ]
    assert "<td" in trace._repr_html_() and "reduce_scatter" in trace._repr_html_()
    above, below = trace.plot().axes
    assert (
        len(above.get_yticks()) == 3 and max(below.lines[0].get_ydata()) == max(n for _, n in trace.gathered[0]) / 1000
    )


def test_an_empty_trace_an_error_and_misuse(mesh):
    with fz.trace(mesh) as empty:
        assert "not ended" in repr(empty)
        with pytest.raises(fz.UsageError, match="after its `with` block"):
            _ = empty.events
        with pytest.raises(fz.UsageError, match="traced already"), fz.trace(mesh):
            pass
    assert (empty.events, empty.bytes_sent, empty.peak_gathered_bytes, len(empty.plot().axes)) == ([], 0, 0, 2)
    params = fz.shard({"w": torch.ones(3)}, fz.P("data"), mesh)
    with pytest.raises(fz.RankError), fz.trace(mesh) as failed:
        fz.evaluate(lambda p, x: p["w"].sum().item() / 0)(params, torch.ones(3))
    assert [event.leaves for event in failed.events] == [("w",)] * 3
    for arguments, message in (
        ({"mesh": 2}, "must be a fz.Mesh"),
        ({"mesh": mesh, "profile": __file__}, "cannot make"),
    ):
        with pytest.raises(fz.UsageError, match=message), fz.trace(**arguments):
            pass
