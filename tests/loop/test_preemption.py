"""`fz.Preemption` stops all processes at one step, and the run goes on from there on any mesh."""

import concurrent.futures
import os
import signal

import pytest
import torch

import fzero as fz
from tests.support.checks import assert_close
from tests.support.launcher import launch
from tests.support.meshes import each_rank, shared_mesh

SIGNALS = signal.SIGTERM, signal.SIGUSR1


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_sets_the_flag_and_the_handlers_come_back(mesh, number):
    before = list(map(signal.getsignal, SIGNALS))
    with fz.Preemption(mesh) as outer:
        with fz.Preemption(mesh) as inner:
            assert not inner.requested
            signal.raise_signal(number)
            assert inner.requested and inner.requested
        assert outer.requested
    assert outer.requested and list(map(signal.getsignal, SIGNALS)) == before


def test_a_signal_to_one_local_worker_counts_only_inside_the_block(mesh):
    def signal_rank_1():
        each_rank(mesh, lambda rank: rank.index == 1 and signal.raise_signal(signal.SIGTERM))

    signal_rank_1()
    with fz.Preemption(mesh) as preemption:
        assert not preemption.requested
        signal_rank_1()
        assert preemption.requested


def test_a_child_that_is_forked_in_the_block_can_be_ended(mesh):
    with fz.Preemption(mesh):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM


def test_where_it_cannot_hear_it_says_so(mesh):
    with pytest.raises(fz.UsageError, match="only in its block"):
        _ = fz.Preemption(mesh).requested
    with concurrent.futures.ThreadPoolExecutor() as pool, pytest.warns(UserWarning, match="main thread"):
        assert not pool.submit(fz.Preemption(mesh).__enter__).result().requested


ROWS = torch.arange(7.0, dtype=torch.float64)


def train(mesh, folder, signal_at=None):
    """Returns the weight, and the batches that this run saw. The signal goes to this process during a step."""
    program = os.getpid()

    def loss_fn(w, x, sends):
        if sends:
            os.kill(program, signal.SIGTERM)
        return fz.Loss((w - x).square().mean(), aux=x)

    trainer, seen = fz.zero(loss_fn, fz.optim.sgd(0.1, momentum=0.9), mesh, donate=True), []
    checkpoints = fz.Checkpoints(folder)
    step, state = checkpoints.restore(trainer.init(torch.zeros(())), donate=True)
    with fz.Preemption(mesh) as preemption:
        for batch in fz.loader(ROWS, mesh, 3, start=step, epochs=2):
            state, metrics = trainer.step(state, batch, fz.local((step := step + 1) == signal_at))
            seen.append(metrics.aux.tolist())
            if preemption.requested:
                checkpoints.save(step, state, background=True)
                break
    assert signal_at is None or checkpoints.steps == [signal_at]
    return fz.unshard(state.params), seen


@pytest.mark.sweep(1)
@pytest.mark.parametrize("launched", [True, False])
@pytest.mark.parametrize("step", [2, 1, 3, 4, 5, 6])
def test_a_run_that_is_preempted_at_any_step_goes_on_as_the_unbroken_one(mesh, tmp_path, launched, step):
    """Under a launcher one process gets the signal: the last, if it has a row in that step."""
    batches = [batch.tolist() for batch in fz.loader(ROWS, mesh, 3, epochs=2)]
    optimizer = torch.optim.SGD([expected := torch.zeros((), requires_grad=True)], 0.1, momentum=0.9)
    for batch in batches:
        optimizer.zero_grad()
        (expected - torch.tensor(batch)).square().mean().backward()
        optimizer.step()

    if launched:
        victim = int(step % 3 > 0)
        stopped = launch(lambda n: train(fz.Mesh(device="cpu"), tmp_path, step if n == victim else None), 2)
    else:
        stopped = [train(shared_mesh(data=2), tmp_path, step)]
    weight, later = train(mesh, tmp_path)
    assert [seen for _, seen in stopped] == [batches[:step]] * len(stopped) and later == batches[step:]
    assert_close(weight, expected.detach())


@pytest.mark.long
def test_a_flag_that_only_process_0_reads_is_a_mismatch_that_says_so():
    def program(number):
        with fz.Preemption(mesh := fz.Mesh(device="cpu")) as preemption:
            return preemption.requested if number == 0 else mesh.memory_stats()

    assert all("must read preemption.requested" in str(error) for error in launch(program, 2))
