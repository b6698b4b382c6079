"""A loss gives the whole batch's gradient, or is refused with the fix. A function of its microbatch never is."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fzero as fz
from tests.support import reference
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import each_rank, shared_mesh
from tests.support.operations import counts_of

CLASSES = 5


def padded(rows=7, lengths=(1, 4, 2, 4, 3, 1, 4, 2, 3)):
    labels = torch.randint(CLASSES, (rows, 4))
    labels[torch.arange(4) >= torch.tensor(lengths[:rows])[:, None]] = -100
    return {"x": torch.randn(rows, 4, 3), "y": labels}


def logits(w, b):
    return (b["x"] @ w).flatten(0, 1)


def ce(w, b, **options):
    return F.cross_entropy(logits(w, b), b["y"].flatten(), **options)


def errors(w, b):
    return (b["x"] @ w).square().sum(2)


def mask(b):
    return b["y"] >= 0


def whole(loss_fn, w, batch):
    grad, loss = torch.func.grad_and_value(loss_fn)(w, batch)
    return loss.item(), grad


def by_microbatch(loss_fn, w, batch, ranks, microbatches=1):
    loss, grads = reference.mean_loss_and_gradients(
        lambda p, b: loss_fn(p["w"], b), {"w": w}, batch, ranks, microbatches
    )
    return loss, grads["w"]


def sharded(loss_fn, w, batch, mesh, steps=1, **options):
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, **options)
    state = trainer.init(w)
    for _ in range(steps):
        _, metrics, grads = trainer.gradients(state, batch)
    return metrics.loss, fz.unshard(grads)


@pytest.fixture
def w():
    return torch.randn(3, CLASSES)


def sequence_means(w, b):
    return [F.cross_entropy(x @ w, y) for x, y in zip(b["x"], b["y"], strict=True)]


EXACT = {
    "cross-entropy": ce,
    "class weights": lambda w, b: ce(w, b, weight=torch.arange(1.0, CLASSES + 1)),
    "label smoothing": lambda w, b: ce(w, b, label_smoothing=0.1),
    "classes second": lambda w, b: nn.CrossEntropyLoss()((b["x"] @ w).transpose(1, 2), b["y"]),
    "nll": lambda w, b: F.nll_loss(logits(w, b).log_softmax(1), b["y"].flatten()),
    "scaled, with a regulariser": lambda w, b: ce(w, b) / 4 + 0.1 * w.square().sum() - w.abs().mean(),
    "learnt factor": lambda w, b: w[0, 0].exp() * ce(w, b) - w[0, 0],
    "two heads": lambda w, b: torch.stack([ce(w, b), ce(w.sin(), b)]).mean(),
    "mean of sequences": lambda w, b: sum(sequence_means(w, b)) / len(b["x"]),
    "stack of sequences": lambda w, b: torch.stack(sequence_means(w, b)).mean(),
    "tokens a row": lambda w, b: ce(w, b) * mask(b).sum() / len(b["x"]),
    "never nan": lambda w, b: ce(w, b).nan_to_num(),
    "zero for no labels": lambda w, b: torch.where(mask(b).any(), ce(w, b), 0.0),
    "weights": lambda w, b: (errors(w, b) * mask(b)).mean(),
    "unreduced": lambda w, b: ce(w, b, reduction="none").mean(),
    "sum over rows": lambda w, b: errors(w, b).sum() / len(b["x"]) + w.abs().sum(),
    "divided first": lambda w, b: (errors(w, b) / len(b["x"])).sum(),
}


@pytest.mark.sweep(len(EXACT))
@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("name", EXACT)
def test_a_mean_is_the_whole_batchs(mesh, w, name, microbatches):
    batch = padded()
    assert_close(sharded(EXACT[name], w, batch, mesh, microbatches=microbatches), whole(EXACT[name], w, batch))


@pytest.mark.parametrize("strict", [False, True])
def test_labels_are_counted_at_every_step_and_a_microbatch_may_have_none(w, stage, strict):
    trainer = fz.zero(ce, fz.optim.sgd(), shared_mesh(strict, data=2), stage=stage, microbatches=2)
    state = trainer.init(w)
    for lengths in ([4] * 4, [1, 4, 2, 3], [0, 0, 0, 2], [3, 0, 4, 1]):
        batch = padded(4, lengths)
        _, metrics, grads = trainer.gradients(state, batch)
        assert_close((metrics.loss, fz.unshard(grads)), whole(ce, w, batch))


def test_a_zero_in_place_of_no_labels_weighs_nothing(mesh, w):
    def loss_fn(w, b):
        return ce(w, b) if mask(b).any() else logits(w, b).sum() * 0

    batch = padded(3, [0, 1, 4])
    assert_close(sharded(loss_fn, w, batch, mesh), whole(ce, w, batch))


def test_labels_are_counted_under_recomputation(mesh, w):
    batch = padded()
    assert_close(sharded(fz.remat(ce), w, batch, mesh), whole(ce, w, batch))


def test_the_transforms_count_labels_too(mesh, w):
    batch, vector = padded(), torch.randn_like(w)
    loss, grad = whole(ce, w, batch)
    placed = fz.shard(w, fz.P("data"), mesh)
    assert_close(fz.evaluate(ce)(placed, batch).item(), loss)
    assert_close(fz.unshard(fz.value_and_grad(ce)(placed, batch)[1]), grad)
    assert_close(fz.jvp(ce)(placed, vector, batch)[1], (grad * vector).sum())
    product = torch.func.jvp(lambda w: torch.func.grad(ce)(w, batch), (w,), (vector,))[1]
    assert_close(fz.unshard(fz.hvp(ce)(placed, vector, batch)), product)


SUMS = {
    "sum": lambda w, b: errors(w, b).sum(),
    "summed cross-entropy": lambda w, b: ce(w, b, reduction="sum"),
    "over a global count": lambda w, b: ce(w, b, reduction="sum") / torch.tensor(19),
    "mean times rows": lambda w, b: errors(w, b).mean() * len(b["x"]),
    "mean times labels": lambda w, b: ce(w, b) * mask(b).sum(),
    "mean of a sum": lambda w, b: errors(w, b).sum(0).mean(),
    "loop": lambda w, b: sum(row.mean() for row in errors(w, b)),
    "norm": lambda w, b: torch.linalg.vector_norm(errors(w, b), 1),
}
PARTLY_SUMS = {
    "with a regulariser": lambda w, b: errors(w, b).sum() + w.abs().sum(),
    "a small term": lambda w, b: errors(w, b).mean() + 1e-6 * logits(w, b).abs().sum(),
    "dropout": lambda w, b: F.dropout(errors(w, b)).sum(),
    "noise": lambda w, b: F.mse_loss(logits(w, b), torch.randn_like(logits(w, b)), reduction="sum"),
    "numpy's noise": lambda w, b: (errors(w, b) + torch.from_numpy(np.random.rand(*b["y"].shape))).sum(),
    "drawn classes": lambda w, b: (errors(w, b) + torch.multinomial(torch.ones(len(b["x"]), 2), 1)).sum(),
    "attention": lambda w, b: F.scaled_dot_product_attention(*[b["x"] @ w] * 3, dropout_p=0.5).square().sum(),
    "inner gradient": lambda w, b: torch.func.grad(lambda x: (x @ w).sin().sum())(b["x"]).square().sum(),
}


@pytest.mark.sweep(8)
@pytest.mark.parametrize("rows", [7, 3])
@pytest.mark.parametrize("name", SUMS | PARTLY_SUMS)
def test_a_bare_sum_is_refused_and_the_state_survives(mesh, w, name, rows):
    trainer = fz.zero((SUMS | PARTLY_SUMS)[name], fz.optim.sgd(), mesh, donate=True)
    state = trainer.init(w)
    for _ in range(2):
        with pytest.raises(fz.UsageError, match=r"fz\.Sum\(loss\)"):
            trainer.step(state, padded(rows))
    assert_equal(fz.unshard(state.params), w)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_bare_sum_is_refused_in_16_bits(mesh, w, precision):
    with pytest.raises(fz.UsageError, match=r"fz\.Sum"):
        sharded(
            lambda w, x: (x.to(w.dtype) @ w).square().sum(), w.float(), torch.randn(9, 3), mesh, precision=precision
        )


@pytest.mark.sweep
@pytest.mark.parametrize("name", SUMS)
def test_a_declared_sum_is_the_whole_batchs(mesh, w, stage, name):
    batch = padded()
    result = sharded(lambda w, b: fz.Loss(fz.Sum(SUMS[name](w, b))), w, batch, mesh, stage=stage, microbatches=2)
    assert_close(result, whole(SUMS[name], w, batch))


def test_the_transforms_take_a_sum_and_refuse_a_bare_one(mesh, w):
    batch, vector, placed = padded(), torch.randn_like(w), fz.shard(w, fz.P("data"), mesh)
    loss, grad = whole(total := SUMS["sum"], w, batch)
    declared = lambda w, b: fz.Sum(total(w, b))  # noqa: E731
    assert_close(fz.unshard(fz.value_and_grad(declared)(placed, batch)[1]), grad)
    assert_close([x.item() for x in fz.jvp(declared)(placed, vector, batch)], [loss, (grad * vector).sum().item()])
    assert_close(fz.unshard(fz.per_example_grads(declared)(placed, batch)).sum(0), grad)
    for transform in (fz.jvp, fz.hvp):
        with pytest.raises(fz.UsageError, match=r"fz\.Sum"):
            transform(total)(placed, vector, batch)


def test_one_microbatch_is_the_whole_batch_and_needs_no_annotation(w):
    batch = padded()
    assert_close(sharded(SUMS["sum"], w, batch, shared_mesh(data=1)), whole(SUMS["sum"], w, batch))


MASKED = {
    "by hand": lambda w, b: (errors(w, b) * mask(b)).sum() / mask(b).sum(),
    "clamped": lambda w, b: (errors(w, b) * mask(b)).sum() / mask(b).sum().clamp(min=1),
    "with an epsilon": lambda w, b: (errors(w, b) * mask(b)).sum() / (mask(b).sum() + 1e-8),
    "python number": lambda w, b: (errors(w, b) * mask(b)).sum() / mask(b).sum().item(),
    "indexed": lambda w, b: errors(w, b)[mask(b)].mean(),
    "two means": lambda w, b: (errors(w, b) * mask(b)).mean() / mask(b).double().mean(),
    "summed cross-entropy": lambda w, b: ce(w, b, reduction="sum") / mask(b).sum(),
    "with dropout": lambda w, b: (F.dropout(errors(w, b)) * mask(b)).sum() / mask(b).sum(),
    "times a reciprocal": lambda w, b: (errors(w, b) * mask(b)).sum() * (1 / mask(b).sum()),
    "nanmean": lambda w, b: errors(w, b).masked_fill(~mask(b), torch.nan).nanmean(),
    "a mask over its sum": lambda w, b: (errors(w, b) * mask(b) / mask(b).sum()).sum(),
}
TWO_COUNTS = {
    "labels and rows": lambda w, b: ce(w, b) + 0.1 * errors(w, b).mean(),
    "two counts of labels": lambda w, b: ce(w, b) + F.cross_entropy(b["x"][:, 0] @ w, b["y"][:, 0]),
}


def test_a_mask_that_was_divided_by_its_mean_is_refused(mesh, w):
    with pytest.raises(fz.UsageError, match=r"fz\.Loss\(loss, weight="):
        sharded(lambda w, b: (errors(w, b) * (mask(b) / mask(b).double().mean())).mean(), w, padded(), mesh)


def test_means_with_noise_or_batch_norm_are_not_taken_for_sums(mesh, w):
    def loss_fn(w, b):
        h = F.batch_norm(logits(w, b), None, None, training=True) + torch.from_numpy(np.random.rand(4 * len(b["x"]), 1))
        return h.square().sum() / len(h) + h.sigmoid().mean(0).square().sum()

    assert sharded(loss_fn, w, padded(), mesh)[0] > 0


@pytest.mark.parametrize(
    "layer", [lambda: nn.LSTM(4, 4), lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0)], ids=["rnn", "attention"]
)
def test_a_batch_that_has_time_first_is_refused(mesh, layer):
    def output(p, x):
        return y[0] if isinstance(y := apply(p, x), tuple) else y

    params, apply = fz.functional(layer())
    x = torch.randn(9, 3, 4)  # each rank's 3 steps look like its 3 sequences
    for transform in (fz.value_and_grad, fz.evaluate):
        with pytest.raises(fz.UsageError, match="batch_first=False takes for time"):
            transform(lambda p, x: output(p, x).sin().mean())(fz.shard(params, fz.P(), mesh), x)
    expected = whole(lambda p, x: output(p, x).sin().mean(), params, x)
    assert_close(
        sharded(lambda p, x: output(p, x.transpose(0, 1)).sin().mean(), params, x.transpose(0, 1), mesh), expected
    )
    assert_close(
        sharded(lambda p, x: output(p, x).sin().mean(), params, fz.microbatches(list(x.split(1, 1))), mesh), expected
    )


@pytest.mark.sweep(6)
@pytest.mark.parametrize("rows", [6, 3])
@pytest.mark.parametrize("name", MASKED | TWO_COUNTS)
def test_a_masked_mean_is_refused_at_the_first_batch_that_needs_its_weight(mesh, w, name, rows):
    trainer = fz.zero((MASKED | TWO_COUNTS)[name], fz.optim.sgd(0.0), mesh)
    state = trainer.init(w)
    for _ in range(2):
        state, _ = trainer.step(state, padded(rows, [4] * rows))
    with pytest.raises(fz.UsageError, match=r"fz\.Loss\(loss, weight=" if name in MASKED else r"return fz\.Sum"):
        trainer.step(state, padded(rows, [1, 1, 4, 4, 3, 2]))


def test_a_weight_or_a_mean_says_how_the_loss_combines(mesh, w):
    batch, masked = padded(), MASKED["by hand"]
    for declare in (fz.Loss, fz.Mean):
        result = sharded(lambda w, b, declare=declare: declare(masked(w, b), mask(b).sum()), w, batch, mesh)
        assert_close(result, whole(masked, w, batch))
    result = sharded(lambda w, b: fz.Mean(SUMS["sum"](w, b)), w, batch, mesh)
    assert_close(result, by_microbatch(SUMS["sum"], w, batch, 3))


def in_batch_negatives(w, b):
    h = b["x"][:, 0] @ w
    return F.cross_entropy(h @ h.T, torch.arange(len(h)))


def balance(w, b):
    probabilities = logits(w, b).softmax(1)
    return (F.one_hot(probabilities.argmax(1), CLASSES).double().mean(0) * probabilities.mean(0)).sum()


def triplets(w, b):
    h = b["x"].mean(1) @ w
    margins = (h @ h.T + 1).relu()
    return margins.sum() / (margins > 0).sum()


def dice(w, b):
    scores = errors(w, b).sigmoid()
    return 1 - 2 * (scores * mask(b)).sum() / (scores.sum() + mask(b).sum())


OF_THE_MICROBATCH = {
    "in-batch negatives": in_batch_negatives,
    "balance": balance,
    "triplets": triplets,
    "dice": dice,
    "batch norm": lambda w, b: F.batch_norm(logits(w, b), None, None, training=True).exp().sum(),
    "softmax weights": lambda w, b: (errors(w, b).flatten().softmax(0) * errors(w, b).flatten()).sum(),
    "normalised": lambda w, b: errors(w, b).mean() / b["x"].std(),
    "by a mean": lambda w, b: errors(w, b).mean() / b["x"].abs().mean(),
    "largest": lambda w, b: errors(w, b).max(),
    "perplexity": lambda w, b: ce(w, b).exp(),
    "branch": lambda w, b: ce(w, b) if b["y"][0, 1] >= 0 else errors(w, b).mean(),
    "branch in a factor": lambda w, b: ce(w, b) * (2 if b["y"][0, 1] >= 0 else 1),
    "factor from a row": lambda w, b: errors(w, b).sum() / len(b["x"]) * b["x"][0, 0, 0].abs(),
}


@pytest.mark.sweep(7)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", OF_THE_MICROBATCH)
def test_a_function_of_the_microbatch_is_their_mean_by_rows(mesh, name, seed):
    torch.manual_seed(seed)
    w, batch, loss_fn = torch.randn(3, CLASSES), padded(9 - seed), OF_THE_MICROBATCH[name]
    for steps in (1, 2):
        assert_close(sharded(loss_fn, w, batch, mesh, steps), by_microbatch(loss_fn, w, batch, 3))


def test_a_routers_penalty_leaves_the_labels_as_the_weight(mesh, w):
    def loss_fn(w, b):
        return ce(w, b) + 0.1 * balance(w, b)

    batch = padded()
    pieces = reference.pieces(batch, 3, 1)
    expected = whole(lambda w, _: reference.weighted_loss(lambda b: (loss_fn(w, b), mask(b).sum()), pieces), w, None)
    assert_close(sharded(loss_fn, w, batch, mesh), expected)


def test_a_random_factor_is_not_taken_for_a_count(mesh, w):
    def loss_fn(w, b):
        return errors(w, b).sum() / (len(b["x"]) * (1 + torch.rand(())))

    assert all(sharded(loss_fn, w, padded(), mesh, seed=seed)[0] > 0 for seed in range(3))


def test_a_sum_that_starts_at_zero_is_found_later(mesh, w):
    trainer = fz.zero(lambda w, b, scale: (scale * errors(w, b)).sum() + w.sum(), fz.optim.sgd(0.0), mesh)
    state, _ = trainer.step(trainer.init(w), padded(), 0.0)
    with pytest.raises(fz.UsageError, match=r"fz\.Sum"):
        trainer.step(state, padded(), 1.0)


def test_only_the_first_step_of_a_doubtful_loss_runs_it_again(mesh, w):
    def calls_in_each_step(loss_fn):
        def counted(w, b):
            fz.runtime.rank.running_rank("a test").loss_calls += 1
            return loss_fn(w, b)

        trainer = fz.zero(counted, fz.optim.sgd(0.0), mesh)
        state = trainer.init(w)
        for _ in range(11):
            each_rank(mesh, lambda rank: setattr(rank, "loss_calls", 0))
            trainer.step(state, padded())
            yield max(each_rank(mesh, lambda rank: rank.loss_calls))

    for plain in (ce, EXACT["unreduced"]):
        assert list(calls_in_each_step(plain)) == [1] * 11
    first, *later = calls_in_each_step(EXACT["scaled, with a regulariser"])
    assert first > 1 and later == [1] * 10


def test_a_check_prints_nothing_and_changes_no_python_state(mesh, w, capsys):
    calls = []

    def loss_fn(w, b):
        calls.append(1)
        print("called")
        return fz.Loss(EXACT["sum over rows"](w, b), aux=torch.tensor([len(calls)]))

    trainer = fz.zero(loss_fn, fz.optim.sgd(0.0), mesh)
    state, first = trainer.step(trainer.init(w), padded())
    assert capsys.readouterr().out == "called\n"
    assert first.aux.tolist() == [1, 1, 1] and trainer.step(state, padded())[1].aux.max() <= 2


def test_a_check_runs_no_collective_of_the_users(mesh, w):
    def loss_fn(w, b):
        torch.distributed.all_reduce(count := mask(b).sum())
        return fz.Loss(errors(w, b).sum() / count, aux=count)

    assert fz.zero(loss_fn, fz.optim.sgd(), mesh).step(fz.zero(ce, fz.optim.sgd(), mesh).init(w), padded())[1].aux == 19


class Attach(torch.autograd.Function):
    """As Megatron and DeepSeek add a router's loss."""

    @staticmethod
    def forward(ctx, h, penalty):
        return h.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


@pytest.mark.parametrize("strict", [False, True])
def test_a_penalty_that_is_attached_in_backward_has_its_true_size(w, stage, strict):
    def attached(w, b):
        h = b["x"] @ w
        return Attach.apply(h, h.sin().mean()).square().mean()

    batch = padded()
    _, expected = whole(lambda w, b: (b["x"] @ w).square().mean() + (b["x"] @ w).sin().mean(), w, batch)
    assert_close(sharded(attached, w, batch, shared_mesh(strict, data=2), stage=stage, microbatches=2)[1], expected)


@pytest.mark.parametrize(
    ("loss_fn", "message"),
    [
        (lambda w, b: fz.Loss(fz.Sum(w.sum()), weight=2), "leave out fz.Loss's own weight"),
        (lambda w, b: fz.Sum(w), "scalar"),
        (lambda w, b: fz.Max(w.sum()), "not a Max"),
        (lambda w, b: fz.Sum(w.sum()) if len(b["x"]) == 3 else w.sum(), "in some microbatches and not in others"),
    ],
)
def test_bad_input(mesh, w, loss_fn, message):
    with pytest.raises(fz.UsageError, match=message):
        sharded(loss_fn, w, padded(), mesh)


def test_a_term_that_a_number_scales_is_read_under_a_dispatch_mode(mesh):
    trainer = fz.zero(lambda w, x: 0.25 * (w * x).mean(), fz.optim.sgd(), mesh)
    state, results = trainer.init(torch.ones(3)), []
    counts_of(lambda: results.append(trainer.step(state, torch.ones(6, 3))[1].loss), mesh)
    assert results == [0.25]
