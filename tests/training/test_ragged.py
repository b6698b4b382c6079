"""Batches that cannot be cut along dimension 0 of their tensors."""

import types
import warnings

import pytest
import torch
import torch.nn.functional as F

import fzero as fz
from tests.support.checks import assert_close
from tests.support.meshes import shared_mesh


def gradient(loss_fn, w, batch, mesh, **options):
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, **options)
    return fz.unshard(trainer.gradients(trainer.init(w), batch)[2])


def detection_loss(w, batch):
    assert type(batch["targets"]) is list
    pairs = zip(batch["images"] @ w, batch["targets"], strict=True)
    return sum(target["weight"] * (guess - target["boxes"]).square().sum() for guess, target in pairs) / len(
        batch["images"]
    )


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_list_is_cut_with_the_tensors(mesh, microbatches):
    w, targets = torch.randn(3, 4), [{"boxes": torch.randn(n, 4), "weight": n + 1.0} for n in (1, 3, 0, 5, 2)]
    batch = {"images": torch.randn(5, 3), "targets": targets}
    given = batch | {"targets": fz.rows(targets)}
    expected = torch.func.grad(detection_loss)(w, batch)
    assert_close(gradient(detection_loss, w, given, mesh, microbatches=microbatches), expected)
    rows = fz.per_example_grads(detection_loss, microbatches=microbatches)(fz.shard(w, fz.P("data"), mesh), given)
    assert_close(fz.unshard(rows).mean(0), expected)


def test_the_loss_gets_copies_of_the_entries(mesh):
    def fn(w, entries):
        return torch.stack([entry.add_(1).sum() for entry in entries])

    shared = torch.zeros(2)
    assert (
        fz.evaluate(fn, microbatches=2)(fz.shard(torch.ones(3), fz.P(), mesh), fz.rows([shared] * 6)).tolist()
        == [2] * 6
    )


def make_packs(count):
    edges = [[0, 3, 7], [0, 2, 4, 9], [0, 5], [0, 1, 2], [0, 4, 6]][:count]
    return [{"tokens": torch.randn(1, each[-1], 3), "edges": torch.tensor(each)} for each in edges]


def packed_total(w, pack):
    sequences = (pack["tokens"][0] @ w).split(pack["edges"].diff().tolist())
    return sum(sequence.cumsum(0).square().sum() for sequence in sequences)


@pytest.mark.sweep
@pytest.mark.parametrize("count", [5, 2])
@pytest.mark.parametrize("strict", [False, True])
def test_ready_made_microbatches_are_never_cut(stage, count, strict):
    def mean(w, pack):
        return fz.Loss(packed_total(w, pack) / pack["edges"][-1], pack["edges"][-1])

    w, packs, mesh = torch.randn(3), make_packs(count), shared_mesh(strict, data=3)
    total = torch.func.grad(lambda w: sum(packed_total(w, pack) for pack in packs))(w)
    tokens = sum(pack["edges"][-1] for pack in packs)
    assert_close(gradient(mean, w, fz.microbatches(packs), mesh, stage=stage, microbatches=2), total / tokens)
    summed = gradient(lambda *args: fz.Sum(packed_total(*args)), w, fz.local(fz.microbatches(packs)), mesh, stage=stage)
    assert_close(summed, total)


def test_they_are_dealt_in_order_and_may_be_any_object(mesh):
    def fn(w, pack):
        return torch.tensor([[fz.axis_index("data"), len(pack.nodes)]])

    packs = [types.SimpleNamespace(nodes=torch.ones(n)) for n in range(1, 6)]
    result = fz.evaluate(fn)(fz.shard(torch.ones(3), fz.P(), mesh), fz.microbatches(packs))
    assert result.tolist() == [[0, 1], [0, 2], [1, 3], [1, 4], [2, 5]]


def test_one_weighs_its_rows_or_its_labels(mesh):
    def mean(w, x):
        return (x @ w).square().mean()

    def cross_entropy(w, pack):
        return F.cross_entropy(pack["tokens"][0] * w, pack["tokens"][0].argmax(1))

    w, packs = torch.randn(3), make_packs(4)
    parts = [torch.randn(rows, length, 3) for rows, length in ((2, 5), (0, 1), (3, 2), (1, 4))]
    expected = torch.func.grad(lambda w: sum(len(x) * mean(w, x) for x in parts if len(x)) / 6)(w)
    assert_close(gradient(mean, w, fz.microbatches(parts), mesh), expected)
    joined = {"tokens": torch.cat([pack["tokens"] for pack in packs], 1)}
    assert_close(gradient(cross_entropy, w, fz.microbatches(packs), mesh), torch.func.grad(cross_entropy)(w, joined))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (lambda: make_packs(1)[0], r"(?s)unequal numbers of rows.*fz\.rows.*fz\.microbatches"),
        (lambda: (torch.ones(3), (1.0, 2.0, 3.0)), r"(?s)would not be cut:\n  1.*fz\.rows.*fz\.microbatches"),
        (lambda: types.SimpleNamespace(nodes=[torch.ones(2)]), r"(?s)cannot be cut by row.*fz\.rows.*fz\.microbatches"),
        (lambda: (torch.ones(3), fz.rows([1, 2])), "0: 3 rows\n  1: 2 rows"),
        (lambda: fz.microbatches(make_packs(2)), r"has no weight.*fz\.Loss\(mean, weight=count\)"),
        (lambda: fz.microbatches([torch.ones(2), torch.ones(3)]), r"fz\.Sum\(loss\)"),
        (lambda: {"packs": fz.microbatches([])}, "around the whole batch"),
        (lambda: fz.microbatches([fz.local(torch.ones(2))]), "around the whole batch"),
        (lambda: fz.microbatches({"x": torch.ones(2)}), "takes a list with one entry for each microbatch, not a dict"),
        (lambda: fz.rows(3), "takes a list with one entry for each example, not a int"),
    ],
)
def test_bad_input(mesh, batch, message):
    with pytest.raises(fz.UsageError, match=message):
        gradient(lambda w, x: (w * (x if torch.is_tensor(x) else 1)).sum(), torch.ones(()), batch(), mesh)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("sizes", "warns"), [([1] * 4, True), ([2] * 19 + [1, 1], True), ([3] + [1] * 21, False), ([1, 3, 1, 1], False)]
)
def test_ranks_that_are_idle_at_every_step_get_one_warning(mesh, sizes, warns):
    trainer = fz.zero(lambda w, x: (w * x).mean(), fz.optim.sgd(), mesh)
    state = trainer.init(torch.ones(()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in sizes:
            trainer.step(state, torch.ones(rows, 8))
    assert [(x.category, "2 idle" in str(x.message), x.filename) for x in caught] == [
        (fz.TrainingWarning, True, __file__)
    ] * warns
