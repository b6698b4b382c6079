"""Random programs, each with one fault at a random rank and point.

Run them with `python -m tests.faults.harness COUNT [FIRST_SEED]`.

A run passes if every surviving rank ends with the reference result or with the right error, in time, and if the last
checkpoint that was waited for, or a later one, is whole.
"""

import collections
import contextlib
import ctypes
import functools
import os
import random
import re
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import fzero as fz
from fzero.runtime.rank import running_rank
from tests.support import allocator, models, reference
from tests.support.checks import assert_close
from tests.support.launcher import NO_ANSWER, launch
from tests.support.meshes import each_rank
from tests.support.processes import survivors

STEPS, RATE, TIMEOUT = 3, 0.1, 2.0
FAULTS = {"none": 1, "slow": 1, "raise": 3, "mismatch": 2, "interrupt": 2, "kill": 3, "stall": 1}
FAULTS |= {"sigterm": 2, "memory": 3, "disk": 2}


class Scenario(NamedTuple):
    seed: int
    launched: bool
    axes: dict
    options: dict
    depth: int
    branches: bool
    collective: bool
    fault: str
    manner: int  # which of the ways to commit it
    victim: int
    step: int
    point: str
    layer: int
    saves: bool  # in the background, after each step
    forks: bool  # each rank has a child that outlives it, as a data loader's may

    @property
    def ranks(self):
        return self.axes.get("replica", 1) * self.axes["data"]


def draw(seed):
    pick = random.Random(seed)
    axes = pick.choice([{"data": 2}, {"data": 3}, {"data": 4}, {"replica": 2, "data": 2}])
    options = {
        "stage": pick.choice([0, 1, 2, 3, 3, 3]),
        "microbatches": pick.randint(1, 2),
        "donate": pick.random() < 0.5,
        "hpz": "replica" in axes and pick.random() < 0.7,
        "offload": pick.choice([None, None, None, "cpu", *[fz.Offload(*[tempfile.gettempdir()] * 2)] * 2]),
    }
    deck = [(fault, launched) for fault, count in FAULTS.items() for launched in (False, True) for _ in range(count)]
    (fault, launched), depth = deck[seed % len(deck)], pick.randint(1, 4)
    points = ["forward", "backward", "optimizer", *(["transport"] if fault in ("slow", "kill", "stall") else [])]
    points += ["transport"] * (fault == "sigterm")
    points = ["forward", "backward"] if fault in ("memory", "disk") else points  # these strike some time later
    return Scenario(
        *(seed, launched, axes, options, depth, pick.random() < 0.5, pick.random() < 0.5, fault),
        manner=pick.randrange(3),
        victim=pick.randrange(axes.get("replica", 1) * axes["data"]),
        step=pick.randrange(STEPS),
        point=pick.choice(points),
        layer=pick.randrange(depth),
        saves=fault == "disk" or pick.random() < 0.5,
        forks=pick.random() < 0.3,
    )


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, -1))


def prepare_process(scenario, folder):
    (Path(folder) / f"pid.{os.getpid()}").touch()
    if scenario.forks and not os.fork():
        while os.path.exists(folder):
            time.sleep(0.05)
        os._exit(0)


def commit(scenario, clock):
    """The fault itself, on the victim. `clock` is a file whose time says when."""
    if scenario.fault == "memory":  # if the step has too few allocations left, none fails
        allocator.fail_allocation(random.Random(scenario.seed).randrange(12), Path(clock).touch)
        running_rank("a test").cleanup.callback(allocator.stop_failing)
        Path(f"{clock} is set").touch()
        return
    Path(clock).touch()
    axes = tuple(scenario.axes)
    ways = {
        "none": [lambda: None],
        "slow": [lambda: time.sleep(0.3), lambda: hold_the_gil(0.3)],
        "raise": [lambda: 1 / 0, lambda: sys.exit("ZeroDivisionError")],
        "sigterm": [
            lambda: [os.kill(int(file.suffix[1:]), signal.SIGTERM) for file in Path(clock).parent.glob("pid.*")]
        ],
        "disk": [lambda: limit_files(0)],
        "mismatch": [
            lambda: fz.psum(torch.ones(2, dtype=torch.int32), axes),
            lambda: fz.broadcast(torch.ones(2), axes),
            lambda: dist.all_reduce(torch.ones(2)),
        ],
        "interrupt": [lambda: (os.kill(os.getpid(), signal.SIGINT), time.sleep(0.01))],
        "kill": [
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            lambda: os._exit(3),
            lambda: (signal.signal(signal.SIGTERM, signal.SIG_DFL), os.kill(os.getpid(), signal.SIGTERM)),
        ],
        "stall": [lambda: time.sleep(600), lambda: hold_the_gil(600), lambda: os.kill(os.getpid(), signal.SIGSTOP)],
    }[scenario.fault]
    ways[scenario.manner % len(ways)]()


def plain_loss(scenario, params, batch, layer=models.layer, visit=lambda number, h: None):
    h = batch["x"].clone().requires_grad_()
    for number in range(scenario.depth):
        for _ in range(batch["route"][0, number] if scenario.branches else 1):
            h = layer(params[f"w{number}"], params[f"b{number}"], h)
        visit(number, h)
    return (h - batch["y"]).square().mean() + params["b0"].square().sum()


def data_of(scenario):
    torch.manual_seed(scenario.seed)
    batches = [models.regression(9) | {"route": torch.randint(3, (9, scenario.depth))} for _ in range(STEPS)]
    return models.mlp(scenario.depth), batches


def program(scenario, clock):
    """Train, taking a failed step again. Returns the errors with their times, any weights, and the steps saved."""
    folder = os.path.dirname(clock)

    def fire(point):
        has_fired = os.path.exists(clock) or os.path.exists(f"{clock} is set")
        if point == scenario.point and running_rank("a test").index == scenario.victim and not has_fired:
            commit(scenario, clock)

    def sabotage_transport():
        transport, waits = running_rank("a test").transport, iter(range(99))

        def wait(method, *args, **kwargs):
            if next(waits, None) == scenario.layer:
                fire("transport")
            return getattr(type(transport), method)(transport, *args, **kwargs)

        for method in ("_wait", "_run_on_host"):  # for data, and for a header
            vars(transport).setdefault(method, functools.partial(wait, method))

    def loss_fn(params, batch, armed):
        def visit(number, h):
            if armed and number == scenario.layer:
                fire("forward")
                h.register_hook(lambda grad: fire("backward"))
                sabotage_transport()
            if scenario.collective:
                assert fz.psum(torch.ones(2), tuple(scenario.axes)).tolist() == [scenario.ranks] * 2

        return plain_loss(scenario, params, batch, fz.gathered(models.layer), visit)

    def rate(count):
        if count == scenario.step:
            fire("optimizer")
        return RATE

    params, batches = data_of(scenario)
    errors, saved, saving = [], {}, None

    def save_on_sigterm(*_):
        fz.save(f"{folder}/on sigterm", state)
        saved["on sigterm"] = state.step

    def save():
        nonlocal saving
        if (last := saving) is not None:
            saving = None
            last[0].wait()
            saved["run"] = last[1]
        if saved.get("run") != state.step:
            saving = fz.save(f"{folder}/run", state, background=True), state.step

    def is_done():
        return state.step == STEPS and (not scenario.saves or saved.get("run") == STEPS)

    with fz.Mesh(**scenario.axes, device="cpu", timeout=TIMEOUT if scenario.fault == "stall" else 60) as mesh:
        pids = getattr(mesh._ranks, "pids", [])
        trainer = fz.zero(loss_fn, fz.optim.sgd(rate), mesh, **scenario.options)
        state = trainer.init(params)
        (Path(folder) / f"pid.{os.getpid()}").touch()
        before = signal.signal(signal.SIGTERM, save_on_sigterm if scenario.fault == "sigterm" else signal.SIG_DFL)
        each_rank(mesh, lambda rank: prepare_process(scenario, folder))
        while not is_done() and len(errors) < 3 and "closed" not in repr(mesh):
            try:
                if state.step < STEPS:
                    state, _ = trainer.step(state, batches[state.step], state.step == scenario.step)
                if scenario.saves:
                    save()
            except (fz.Error, KeyboardInterrupt) as error:
                errors.append((f"{type(error).__name__}: {error}", time.time()))
                if scenario.fault == "disk":
                    each_rank(mesh, lambda rank: limit_files(-1))
        if scenario.fault == "sigterm":
            time.sleep(0.3)  # for a handler that was due after the last step
        weights = fz.unshard(state.params) if state.step == STEPS and "closed" not in repr(mesh) else None
        if saving is not None and weights is None:
            with contextlib.suppress(fz.CheckpointError):  # the mesh closed before it had ended
                saving[0].wait()
    signal.signal(signal.SIGTERM, before)
    assert survivors(pids) == []
    return errors, weights, saved


def expected_weights(scenario, steps=STEPS):
    params, batches = data_of(scenario)
    for batch in batches[:steps]:
        _, grads = reference.mean_loss_and_gradients(
            lambda p, b: plain_loss(scenario, p, b), params, batch, scenario.ranks, scenario.options["microbatches"]
        )
        params = {name: params[name] - RATE * grads[name] for name in params}
    return params


def check(scenario):
    """Run one scenario, and return the longest time from its fault to an error."""
    victim, fatal = scenario.victim, scenario.fault in ("kill", "stall")
    with tempfile.TemporaryDirectory() as folder:
        clock = os.path.join(folder, "clock")
        if scenario.launched:
            outcomes = launch(lambda number: program(scenario, clock), scenario.ranks, stuck=[victim] if fatal else [])
        else:
            outcomes = [program(scenario, clock)]
        fault = scenario.fault if scenario.fault != "memory" or os.path.exists(clock) else "none"
        fired = os.stat(clock).st_mtime if fault != "none" else 0
        found = {path.parent.name: fz.load(path.parent) for path in Path(folder).glob("*/manifest.json")}
    for state in found.values():
        assert_close(state.params, expected_weights(scenario, state.step))
    pattern, earliest, latest = {
        "raise": (rf"^RankError: On rank {victim}: Traceback.*ZeroDivisionError", 0, 2),
        "mismatch": (
            rf"^MismatchError: .*\n  rank {victim}: (psum|broadcast|torch.distributed)[^\n]*harness.py:\d+",
            0,
            2,
        ),
        "interrupt": (rf"^KeyboardInterrupt|^RankError: On rank {victim}: .*Interrupted", 0, 2),
        "kill": (rf"^MeshError: .*[Rr]ank {victim} (died|was killed|exited)", 0, 5),
        # The others may have begun to wait a moment before the fault.
        "stall": (rf"^MeshError: .*timed out.* for rank {victim}.*waited in trainer.step", TIMEOUT / 2, TIMEOUT + 3),
        "memory": (rf"^OutOfMemoryError: On rank {victim}: Ran out of memory", 0, 3),
        "disk": (rf"^CheckpointError: .*On rank {victim}: Cannot (write|offload).*File too large", 0, 3),
    }.get(fault, (None, 0, 0))
    slowest = 0.0
    assert outcomes.count(NO_ANSWER) == (fatal and scenario.launched)
    for outcome in outcomes:
        if outcome != NO_ANSWER:
            assert not isinstance(outcome, BaseException), repr(outcome)
            errors, weights, saved = outcome
            # A full disk may fail a step, and also the save that was under way.
            assert len(errors) in ((1, 2) if fault == "disk" else (1,) if pattern else (0,)), errors
            assert all(found[name].step >= step for name, step in saved.items())
            assert ("on sigterm" in saved) == (fault == "sigterm")
            if errors:
                message, when = errors[0]
                assert re.search(pattern, message, re.DOTALL), message
                assert earliest <= when - fired < latest, (when - fired, message)
                slowest = max(slowest, when - fired)
            if fatal:
                assert weights is None
            else:
                assert not scenario.saves or found["run"].step == STEPS
                assert_close(weights, expected_weights(scenario))
    return slowest


def main(count, first=0):
    torch.set_default_dtype(torch.float64)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    delays, failures = collections.defaultdict(list), 0
    with fz.Mesh(data=1, device="cpu"):  # keeps the fork server, which would import torch again for most runs
        for scenario in map(draw, range(first, first + count)):
            try:
                delays[scenario.fault].append(check(scenario))
            except Exception as error:
                failures += 1
                print(f"FAILED {scenario}: {error!r}", flush=True)
    print("| Fault | Runs passed | Longest time to the error |\n|---|--:|--:|")
    print("\n".join(f"| {fault} | {len(delays[fault])} | {max(delays[fault], default=0):.2f} s |" for fault in FAULTS))
    return failures


if __name__ == "__main__":
    from tests.faults import harness  # under this name, other processes can import it

    sys.exit(min(1, harness.main(*map(int, sys.argv[1:]))))
