"""`fz.loader` gives the same batches from any start, on any mesh."""

import itertools
import os
import random
import signal
import textwrap

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

import fzero as fz
from tests.support.checks import assert_close, assert_equal
from tests.support.launcher import launch
from tests.support.processes import output_of, python, survivors


class Augmented:
    """Each example is its index, and a draw from each global generator."""

    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return torch.tensor([index, torch.rand(()).item(), np.random.rand(), random.random()])


def test_an_epoch_has_each_example_once_in_an_order_of_its_own(mesh):
    batches = fz.loader(torch.arange(10), mesh, 4, epochs=3)
    assert len(batches) == 9 and list(map(len, batches)) == [4, 4, 2] * 3
    epochs = torch.cat(list(batches)).view(3, 10).tolist()
    assert list(map(sorted, epochs)) == [list(range(10))] * 3 and len(set(map(tuple, epochs))) == 3
    assert torch.cat(list(fz.loader(torch.arange(10), mesh, 4, epochs=1, seed=1))).tolist() not in epochs
    dropping = fz.loader(torch.arange(10), mesh, 4, epochs=2, drop_last=True)
    assert len(dropping) == 4 and torch.cat(list(dropping)).tolist() == epochs[0][:8] + epochs[1][:8]


def test_the_order_never_changes(mesh):
    """A run may resume after an upgrade."""
    assert torch.cat(list(fz.loader(torch.arange(6), mesh, 6, epochs=2))).tolist() == [
        5,
        4,
        0,
        2,
        1,
        3,
        5,
        4,
        2,
        1,
        0,
        3,
    ]


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: Subset(rows, range(7))], ids=["items", "getitems"])
def test_any_start_gives_the_unbroken_runs_batches_and_random_numbers(mesh, wrap):
    unbroken = list(fz.loader(wrap(Augmented(7)), mesh, 3, epochs=2))
    assert len(torch.cat(unbroken)[:, 1:].unique()) == 14 * 3
    for start in range(8):
        resumed = fz.loader(wrap(Augmented(7)), mesh, 3, epochs=2, start=start)
        assert len(resumed) == len(unbroken[start:])
        assert_equal(list(resumed), unbroken[start:])


def test_a_data_set_that_draws_for_few_examples_gives_each_its_own_numbers(mesh):
    class Rarely(Augmented):
        def __getitem__(self, index):
            return super().__getitem__(index) if index == 4 else torch.zeros(4)

    def fifth(rows):
        return torch.cat(list(fz.loader(rows, mesh, 3, epochs=2, shuffle=False)))[4::7]

    assert_equal(fifth(Rarely(7)), fifth(Augmented(7)))


def test_a_late_start_reads_nothing_before_it_and_an_endless_loader_goes_on(mesh):
    batches = fz.loader(rows := Augmented(7), mesh, 3, start=3 * 10**12 + 1, shuffle=False)
    next(batches)
    list(itertools.islice(batches, 2))
    assert rows.read == [3, 4, 5, 6, 0, 1, 2]


def test_the_programs_random_numbers_are_left_alone(mesh):
    def draws(epochs):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        if epochs:
            list(fz.loader(Augmented(4), mesh, 2, epochs=epochs))
        return torch.rand(()).item(), np.random.rand(), random.random()

    assert draws(1) == draws(0)


def test_a_data_set_that_reads_many_at_once_is_asked_once_a_batch(mesh):
    class Table(list):
        def __getitems__(self, indices):
            asked.append(indices)
            return indices

    asked = []
    batches = list(fz.loader(Table(range(5)), mesh, 3, epochs=1))
    assert [batch.tolist() for batch in batches] == asked and len(asked) == 2


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(4))

    def __len__(self):
        return 4


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Stream(), {}, "a Stream does not allow.*islice"),
        (iter([1]), {}, "by index"),
        (DataLoader([1]), {}, "a DataLoader does not allow"),
        ({"train": [1]}, {}, r"keys \['train'\].*one split"),
        ([], {}, "has 0 examples"),
        ([1], {"drop_last": True}, "leave drop_last=False"),
        ([1], {"sampler": [0]}, "sampler: use shuffle="),
        ([1], {"in_order": False}, "must come in order"),
        ([1], {"generator": torch.Generator()}, "use seed="),
        ([1], {"start": -1}, "start must be"),
        ([1], {"epochs": 1.5}, "epochs must be"),
    ],
)
def test_what_could_not_resume_is_refused_at_once(mesh, dataset, options, message):
    with pytest.raises(fz.UsageError, match=message):
        fz.loader(dataset, mesh, 2, **options)


class Sentences(Augmented):
    def __getitem__(self, index):
        self.read.append(index)
        return torch.randint(5, (2 + index % 4,))


def padded(sentences):
    return pad_sequence(sentences, batch_first=True, padding_value=-100)


def bigram_loss(table, tokens):
    return F.cross_entropy(table[tokens[:, :-1].clamp(min=0)].flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "axes", [{"data": 3}, {"replica": 2, "data": 2}, {"data": 2, "model": 2}, {"model": 2, "data": 2}], ids=str
)
def test_launched_processes_read_their_own_rows_and_train_on_the_whole_batch(mesh, axes):
    """The last batch of an epoch has one row, and each process pads to its own length."""
    options = {"start": 1, "epochs": 2, "collate_fn": padded}
    table, whole = torch.zeros(5, 5), Sentences(9)
    for batch in fz.loader(whole, mesh, 4, **options):
        table = table - torch.func.grad(bigram_loss)(table, batch)

    def program(number):
        with fz.Mesh(**axes, device="cpu") as launched:
            trainer, own = fz.zero(bigram_loss, fz.optim.sgd(1.0), launched), Sentences(9)
            state = trainer.init(torch.zeros(5, 5))
            for batch in fz.loader(own, launched, 4, **options):
                state, _ = trainer.step(state, batch)
            rows = fz.loader(Subset(Augmented(9), range(9)), launched, 4, epochs=1)
            seen = [fz.evaluate(lambda w, batch: batch)(state.params, batch) for batch in rows]
            return fz.unshard(state.params), own.read, seen

    tables, reads, seen = zip(*launch(program, np.prod(list(axes.values()))), strict=True)
    assert_close(tables[0], table)
    assert sorted(itertools.chain(*reads)) == sorted(whole.read * axes.get("model", 1))
    assert_equal(seen[-1], list(fz.loader(Augmented(9), mesh, 4, epochs=1)))


@pytest.mark.long
def test_a_random_collate_fn_differs_between_rows_and_not_along_a_model_axis():
    def program(number):
        with fz.Mesh(data=2, model=2, device="cpu") as mesh:
            batches = fz.loader(range(4), mesh, 2, epochs=2, collate_fn=lambda rows: torch.rand(len(rows)))
            return tuple(batch.value.item() for batch in batches)

    draws = launch(program, 4)
    assert draws[0] == draws[1] and draws[2] == draws[3] and len({*draws[0], *draws[2]}) == 8


@pytest.mark.long
@pytest.mark.parametrize("option", ["seed", "start"])
def test_processes_with_different_orders_are_refused(option):
    def program(number):
        trainer = fz.zero(lambda w, x: (w * x).mean(), fz.optim.sgd(), mesh := fz.Mesh(device="cpu"))
        trainer.step(trainer.init(torch.ones(())), next(fz.loader(torch.ones(8), mesh, 4, **{option: number})))

    for error in launch(program, 2):
        assert isinstance(error, fz.MismatchError) and "rank 1: batch" in str(error) and "same seed" in str(error)


def test_workers_give_the_same_batches_and_outlive_a_schedulers_signals(mesh):
    def setup(worker):
        assert isinstance(get_worker_info().dataset, Augmented)

    def warn():
        for number in (signal.SIGTERM, signal.SIGUSR1):
            os.kill(os.getpid(), number)

    def collate(rows):
        warn()
        return torch.stack(rows)

    before = set(psutil.Process().children())
    batches = fz.loader(Augmented(7), mesh, 3, epochs=2, num_workers=2, collate_fn=collate, worker_init_fn=setup)
    at_birth = [warn]
    os.register_at_fork(after_in_child=lambda: [each() for each in at_birth])
    try:
        assert_equal(list(batches), list(fz.loader(Augmented(7), mesh, 3, epochs=2)))
    finally:
        at_birth.clear()
    assert set(psutil.Process().children()) <= before


@pytest.mark.long
@pytest.mark.parametrize(
    ("method", "ending"), [("fork", "pass"), ("fork", "os.kill(os.getpid(), 15)"), ("spawn", "pass")]
)
def test_workers_end_with_the_program_even_if_they_are_stuck(tmp_path, method, ending):
    (tmp_path / "job.py").write_text(
        textwrap.dedent(f"""
        import multiprocessing, os, time, fzero as fz
        def collate(rows):
            time.sleep(600 * (rows != [0]))
        if __name__ == "__main__":
            options = dict(num_workers=2, collate_fn=collate, multiprocessing_context="{method}")
            next(batches := fz.loader(range(9), fz.Mesh(data=1), 1, shuffle=False, **options))
            print(*(child.pid for child in multiprocessing.active_children()), flush=True)
            {ending}
        """)
    )
    finished = python("job.py", cwd=tmp_path, timeout=200)
    pids = list(map(int, (output_of(finished) if ending == "pass" else finished.stdout).split()))
    assert len(pids) == 2 and not survivors(pids) and "Error" not in finished.stderr
