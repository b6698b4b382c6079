"""Modules with buffers, sums, token means and ready-made microbatches, against one run of the whole batch."""

import copy
import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fzero as fz
from tests.support import strategies
from tests.support.breadth import examples
from tests.support.cases import BOUNDS, homes
from tests.support.checks import assert_close
from tests.support.meshes import LAUNCHED, shared_mesh

pytestmark = pytest.mark.filterwarnings("ignore::fzero.TrainingWarning")  # some draws leave ranks idle

WIDTH, LENGTH = 3, 4
WAYS = {"*.tokens": "sum", "*.total": "sum", "*.high": "max", "*.low": "min"}


class Linear(nn.Linear):
    """Computes in its input's dtype, so that rounding the weights is all that a precision does to the result."""

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))


class Router(Linear):
    """A layer that keeps statistics of its outputs, in each of the ways that modules write to a buffer."""

    def __init__(self, keeps_mean):
        super().__init__(WIDTH, WIDTH)
        self.tokens, self.total = nn.Buffer(torch.zeros(WIDTH, dtype=torch.long)), nn.Buffer(torch.ones(WIDTH))
        self.high, self.low = nn.Buffer(torch.tensor(-math.inf)), nn.Buffer(torch.zeros(WIDTH))
        self.centre = nn.Buffer(torch.zeros(WIDTH)) if keeps_mean else None

    def forward(self, x):
        h = super().forward(x)
        seen = h.detach().flatten(0, 1)
        self.tokens += torch.bincount(seen.argmax(1), minlength=WIDTH)
        self.total.data = self.total + seen.sum(0)
        self.high = self.high.maximum(seen.max())
        self.low.copy_(self.low.minimum(seen.amin(0)))
        if self.centre is not None:
            self.centre.lerp_(seen.mean(0), 0.1)
        return h.tanh()


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.transpose(1, 2), labels, **options)


def chunked(logits, labels):
    return fz.linear_cross_entropy(logits, torch.eye(WIDTH), labels)


def masked_mean(logits, labels):
    return (logits.square().sum(2) * (labels >= 0)).sum() / (labels >= 0).sum()


# Each loss as plain PyTorch has it, and the annotation that fzero needs.
LOSSES = {
    "tokens": (cross_entropy, lambda loss, labels: loss),
    "chunked": (cross_entropy, lambda loss, labels: loss),  # and `chunked` on the ranks
    "sum": (lambda *args: cross_entropy(*args, reduction="sum"), lambda loss, labels: fz.Sum(loss)),
    "masked": (masked_mean, lambda loss, labels: fz.Mean(loss, weight=(labels >= 0).sum())),
    "smoothed": (lambda *args: 0.5 * cross_entropy(*args, label_smoothing=0.2), lambda loss, labels: loss),
    "classes": (lambda *args: cross_entropy(*args, weight=torch.arange(1.0, WIDTH + 1)), lambda loss, labels: loss),
    "rows": (lambda logits, labels: logits.sin().mean(), lambda loss, labels: loss),
}


def run(model, loss, batch):
    """The loss, the labels, and what else there is to report."""
    logits, labels = model(batch["x"]), torch.stack(list(batch["y"]))
    hits = logits.argmax(2) == labels
    return loss(logits, labels), labels, [hits.sum(), logits.mean((0, 1)), logits.amax((0, 1)), hits]


def make_batch(rows):
    labels = torch.randint(WIDTH, (rows, LENGTH)).where(
        torch.arange(LENGTH) < torch.randint(LENGTH + 1, (rows, 1)), -100
    )
    labels[-1, 0] = 0  # any microbatch may have no labels, but the batch has one
    return {"x": torch.randn(rows, LENGTH, WIDTH), "y": labels}


def as_given(batch, form, edges, mesh):
    if form == "rows":
        return batch | {"y": fz.rows(list(batch["y"]))}
    if form == "tensors":
        return batch
    cuts = itertools.pairwise(sorted([0, *edges, len(batch["x"])]))
    packs = [{name: column[start:stop] for name, column in batch.items()} for start, stop in cuts]
    if form == "ready-made":
        return fz.microbatches(packs)
    own = torch.arange(len(packs)).flip(0).tensor_split(mesh.process_count)[-1 - mesh.process_index].flip(0)
    return fz.local(fz.microbatches([packs[index] for index in own]))


def rounded(model, precision):
    """`model` as a function, with its weights rounded as a step rounds them."""
    if precision is None:
        return model
    # Rounded in forward only: the reference's own gradient should carry no 16-bit error.
    weights = {name: w + (w.to(precision.compute).float() - w).detach() for name, w in model.named_parameters()}
    return functools.partial(torch.func.functional_call, model, weights)


def assert_matches(actual, expected, precision, scale=1.0):
    """With a precision, the bound is the equivalence property's, relative to `scale` and to 1."""
    if precision is None:
        assert_close(actual, expected)
    else:
        assert_close(actual, expected, rtol=0, atol=BOUNDS[precision.compute] / 4 * max(1.0, scale))


precisions = st.builds(
    lambda compute, narrow_grads: fz.Precision(compute, grads=compute if narrow_grads else "fp32", loss_scale=16),
    st.sampled_from(["bf16", "fp16"]),
    st.booleans(),
)


@examples(1 if LAUNCHED else 2)
@given(
    axes=strategies.mesh_shapes,
    name=st.sampled_from(list(LOSSES)),
    form=st.sampled_from(["ready-made", "tensors", "rows", "local"]),
    options=st.fixed_dictionaries(
        {
            "stage": st.sampled_from([3, 2, 1, 0]),
            "microbatches": st.integers(1, 3),
            "donate": st.booleans(),
            "offload": st.none() | st.builds(fz.Offload, homes, homes),
            "hpz": st.booleans(),
            "keep_gathered": st.sampled_from([0, math.inf]),
            "clip_norm": st.sampled_from([None, 0.1]),
            "precision": st.none() | precisions,
        }
    ),
    strict=st.booleans(),
    sizes=st.lists(st.sampled_from([7, 12, 5, 3, 2, 1]), min_size=2, max_size=2),
    seed=strategies.seeds,
    data=st.data(),
)
def test_training_equals_one_run_of_the_whole_batch(axes, name, form, options, strict, sizes, seed, data):
    torch.manual_seed(seed)
    precision = options["precision"]
    torch.set_default_dtype(torch.float64 if precision is None else torch.float32)
    options = options | {"hpz": options["hpz"] and "replica" in axes}
    # A running mean advances once for each microbatch, and not at all in one of weight 0.
    keeps_mean = options["microbatches"] == 1 and form in ("tensors", "rows") and name in ("sum", "rows")
    model = nn.Sequential(Router(keeps_mean), Router(keeps_mean), Linear(WIDTH, WIDTH))
    params, apply = fz.functional(copy.deepcopy(model))
    each_spec = {key: strategies.specs(leaf.ndim, axes) for key, leaf in params.items()}
    specs = data.draw(st.none() | st.fixed_dictionaries(each_spec), label="specs")

    own_loss = chunked if name == "chunked" else LOSSES[name][0]

    def loss_fn(params, batch):
        loss, labels, (hits, mean, largest, rows) = run(apply.bind(params), own_loss, batch)
        return fz.Loss(LOSSES[name][1](loss, labels), aux=[fz.Sum(hits), fz.Mean(mean), fz.Max(largest), rows])

    mesh = shared_mesh(strict and not LAUNCHED, **axes)
    trainer = fz.zero(loss_fn, fz.optim.sgd(0.1), mesh, specs=specs, buffers=WAYS, **options)
    state, oracle = trainer.init(params), torch.optim.SGD(model.parameters(), 0.1)
    for rows in sizes:
        batch = make_batch(rows)
        given = as_given(batch, form, data.draw(st.lists(st.integers(0, rows), max_size=5)), mesh)
        oracle.zero_grad()
        loss, _, (hits, *aux) = run(rounded(model, precision), LOSSES[name][0], batch)
        loss.backward()
        expected = {key: weight.grad for key, weight in model.named_parameters()}
        norm = nn.utils.get_total_norm(expected.values()).item()

        evaluated = fz.evaluate(loss_fn, precision=precision)(state.params, given)
        assert_matches(evaluated.value, loss.detach(), precision, loss.item())
        grads = fz.unshard(trainer.gradients(state, given)[2])
        assert_matches({key: grads[key] for key in expected}, expected, precision, norm)

        state, metrics = trainer.step(state, given)
        if options["clip_norm"] is not None:
            nn.utils.clip_grad_norm_(model.parameters(), options["clip_norm"])
        oracle.step()
        assert_matches(metrics.loss, loss.item(), precision, loss.item())
        assert_matches(metrics.aux, [hits.item(), *(x.detach() for x in aux)], precision)
        trained = fz.unshard(state.params)
        assert_matches(trained, dict(model.state_dict()), precision)
        if precision is not None:  # or their last bits would soon round to different 16-bit weights
            model.load_state_dict(trained)
