"""The centre of the suite: whatever the tree, loss, placement and options, fzero trains as plain PyTorch does."""

import math
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import fzero as fz
from tests.support import programs, reference, strict_backend
from tests.support.breadth import examples
from tests.support.cases import (
    BOUNDS,
    OPTIMIZERS,
    STEPS,
    as_given,
    cases,
    frozen_of,
    initial_values,
    loss_fn_of,
    make_batch,
    params_of,
    specs_of,
)
from tests.support.checks import assert_equal
from tests.support.compiler import fresh_compiler
from tests.support.meshes import LAUNCHED, bucket_bytes, each_rank, shared_mesh
from tests.support.updates import UpdateCheck

pytestmark = pytest.mark.filterwarnings("ignore::fzero.TrainingWarning")  # some draws have nothing to train


def is_large(leaf):
    return leaf.numel() > 4


class Oracle:
    """The case's optimizer in plain torch. If that is partitioned there are two, since one may couple its leaves."""

    def __init__(self, case, weights):
        cls, _, hyperparameters = OPTIMIZERS[case.optimizer]
        parts = {}
        for weight in weights:
            parts.setdefault(case.declared == "partitioned" and is_large(weight), []).append(weight)
        self.optimizers = [cls(part, **hyperparameters) for part in parts.values()]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


def make_trainer(case, values):
    """The mesh, the trainer and its first state."""
    _, recipe, hyperparameters = OPTIMIZERS[case.optimizer]
    optimizer = recipe(**hyperparameters)
    declarations = {
        "as it is": optimizer,
        "whole": fz.optim.Transform(optimizer.init, optimizer.update),
        "elementwise": fz.optim.Transform(optimizer.init, optimizer.update, elementwise=optimizer.elementwise),
        "partitioned": fz.optim.partition({True: optimizer, False: optimizer}, lambda path, leaf: is_large(leaf)),
    }
    mesh = shared_mesh(case.strict, **case.axes)
    trainer = fz.zero(
        loss_fn_of(case),
        declarations[case.declared],
        mesh,
        specs=None if case.default_specs else specs_of(case),
        frozen=frozen_of(case),
        **case.options,
    )
    return mesh, trainer, trainer.init(params_of(case, values))


def check_case(case, cast=lambda leaf, value: value, bound=None):
    with bucket_bytes(shared_mesh(case.strict, **case.axes), 64 if case.small_buckets else None):
        _check_steps(case, cast, bound)


def _check_steps(case, cast, bound):
    values = initial_values(case)
    mesh, trainer, state = make_trainer(case, values)
    trains = [leaf.role == "trains" for leaf in case.leaves]
    trained = [value.requires_grad_() for value, yes in zip(values, trains, strict=True) if yes]
    oracle = Oracle(case, trained)
    bound = bound or max((BOUNDS[value.dtype] for value in trained), default=BOUNDS[torch.get_default_dtype()])
    updates = UpdateCheck(trained, lambda weights: Oracle(case, weights), case.options["clip_norm"], bound)
    path_of = {index: path for path, index in programs.places(case.nest)}

    def trained_of(tree):
        return [programs.at(tree, path_of[index]) for index, yes in enumerate(trains) if yes]

    def plain_loss(piece):
        params = programs.build(case.nest, list(map(cast, case.leaves, values)))
        return programs.loss_and_weight(case.layers, case.masked, lambda name, f: f, params, piece)

    def assert_near(actual, expected, scale):
        torch.testing.assert_close(actual, expected, rtol=0, atol=bound * max(1.0, scale))

    for step, rows in enumerate(case.rows):
        if case.resume and step == STEPS - 1:
            axes, stage = case.resume
            case = case._replace(
                axes=axes,
                default_specs=True,
                options=case.options | {"stage": stage, "hpz": "replica" in axes and not case.options["hpz"]},
            )
            mesh, trainer, like = make_trainer(case, initial_values(case))
            with tempfile.TemporaryDirectory() as folder:
                fz.save(folder, state)
                state = fz.load(folder, like)
        batch = make_batch(case, rows, step)
        pieces = reference.pieces(batch, mesh.size, case.options["microbatches"], case.options.get("microbatch_size"))
        loss = reference.weighted_loss(plain_loss, pieces)
        for value, grad in zip(trained, reference.gradients(loss, trained), strict=True):
            value.grad = grad
        norm = math.sqrt(sum(value.grad.double().square().sum() for value in trained))

        batch = as_given(case, batch, mesh)
        grads = fz.unshard(trainer.gradients(state, batch)[2])
        state, metrics = trainer.step(state, batch)
        assert_near(metrics.loss, loss.item(), loss.item())
        assert_near(metrics.grad_norm, norm, norm)
        assert (state.step, metrics.skipped) == (step + 1, False)
        for path, index in programs.places(case.nest):
            if trains[index]:
                assert_near(programs.at(grads, path), values[index].grad, norm)
            else:
                assert programs.at(grads, path) is None

        if case.options["clip_norm"] is not None and trained:
            nn.utils.clip_grads_with_norm_(trained, case.options["clip_norm"], torch.tensor(norm))
        oracle.step()
        params = fz.unshard(state.params)
        updates.step(trained_of(grads), trained_of(params))
        for path, index in programs.places(case.nest):
            if trains[index]:
                assert_near(programs.at(params, path), values[index].detach(), 1.0)
                if "precision" in case.options:  # or their last bits would soon round to different 16-bit weights
                    values[index].data.copy_(programs.at(params, path))
            else:
                assert_equal(programs.at(params, path).data, values[index])

    if case.strict:
        strict_backend.assert_one_order(each_rank(mesh, strict_backend.report))


@(settings(max_examples=40) if LAUNCHED else examples(5))  # the run under torchrun has the quick profile
@given(cases([torch.float64]))
def test_training_equals_unsharded_in_float64(case):
    check_case(case)


@pytest.mark.float32
@given(cases([torch.float32]))
def test_training_equals_unsharded_when_the_default_dtype_is_float32(case):
    check_case(case)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@examples(1 / 2)
@given(data=st.data())
def test_training_stays_within_the_bound_of_other_dtypes(dtype, data):
    case = data.draw(cases([dtype, torch.float32, torch.float64]))
    if dtype == torch.float16 and case.optimizer in (
        "adamw",
        "lamb",
    ):  # its second moment underflows in torch.optim too
        case = case._replace(optimizer="momentum")
    check_case(case)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("compute", [torch.bfloat16, torch.float16], ids=str)
@given(case=cases([torch.float32]), grads=st.booleans(), kept=st.booleans())
def test_mixed_precision_equals_a_cast_of_unsharded_masters(compute, case, grads, kept):
    precision = fz.Precision(
        compute, grads=compute if grads else "fp32", keep_fp32=lambda path, leaf: kept and leaf.ndim < 2, loss_scale=16
    )

    def cast(leaf, value):
        stays = leaf.role in ("integer", "buffer") or (kept and value.ndim < 2)
        # Rounded in forward only: the reference's own gradient should carry no 16-bit error.
        return value if stays else value + (value.to(compute).float() - value).detach()

    # Adam would take a full step on the rounding of a gradient that is nearly zero.
    case = case._replace(optimizer="momentum", options=case.options | {"precision": precision})
    check_case(case, cast, BOUNDS[compute] / 4)


@pytest.mark.long
@examples(1 / 5)
@given(cases([torch.float64]))
def test_compiled_training_equals_unsharded(case):
    layers = [layer._replace(wrapper="gathered") if layer.wrapper == "plain" else layer for layer in case.layers]
    case = case._replace(layers=layers, resume=None, options=case.options | {"compile": True, "bitwise": False})
    with fresh_compiler(shared_mesh(case.strict, **case.axes)):
        check_case(case)


def bits_of(tree):
    """Equal only for equal bits: it tells 0 from -0."""
    leaves = [torch.tensor(x, dtype=torch.float64) if isinstance(x, float) else x for x in fz.tree.flatten(tree).leaves]
    return [x.detach().reshape(-1).view(torch.uint8).tolist() if isinstance(x, torch.Tensor) else x for x in leaves]


def bitwise_run(case):
    """The bits of each step's state and metrics."""
    mesh, trainer, state = make_trainer(case, initial_values(case))
    results = []
    with bucket_bytes(mesh, 64 if case.small_buckets else None):
        for step, rows in enumerate(case.rows):
            if case.resume and step == STEPS - 1:
                axes, stage = case.resume
                moved = case._replace(
                    axes=axes, default_specs=True, options=case.options | {"stage": stage, "hpz": False}
                )
                mesh, trainer, like = make_trainer(moved, initial_values(case))
                with tempfile.TemporaryDirectory() as folder:
                    fz.save(folder, state)
                    state = fz.load(folder, like)
            state, metrics = trainer.step(state, as_given(case, make_batch(case, rows, step), mesh))
            results.append(bits_of((fz.unshard(state), metrics)))
    if case.strict:
        strict_backend.assert_one_order(each_rank(mesh, strict_backend.report))
    return results


@given(
    case=cases([torch.float32, torch.float32, torch.float64, torch.bfloat16]),
    size=st.integers(1, 3),
    precision=st.sampled_from(
        [None, "bf16", None, fz.Precision("fp16", loss_scale=16), fz.Precision("bf16", grads="bf16")]
    ),
)
def test_bitwise_training_has_the_bits_of_one_rank_at_stage_0(case, size, precision):
    """With the properties above, which draw `bitwise` too, those are the unsharded result."""
    same = {"microbatches": None, "microbatch_size": size, "bitwise": True, "precision": precision}
    case = case._replace(options=case.options | same)
    plain = {"stage": 0, "clip_norm": case.options["clip_norm"]} | same
    axes = {"data": LAUNCHED or 1}
    alone = case._replace(axes=axes, default_specs=True, local=False, resume=None, options=plain)
    assert bitwise_run(case) == bitwise_run(alone)


@given(cases([torch.float64, torch.float32]))
def test_a_step_is_pure(case):
    """It changes no argument and no RNG, and repeats bit for bit whatever the ranks have run in between."""
    case = case._replace(options=case.options | {"donate": False})
    mesh, trainer, state = make_trainer(case, initial_values(case))
    batch, other = make_batch(case, case.rows[0], 0), make_batch(case, case.rows[1], 1)

    def numbers_in(tree):
        return [hash(leaf) if isinstance(leaf, str) else leaf for leaf in fz.tree.flatten(tree).leaves]

    def observed():
        rng = [torch.get_rng_state(), *each_rank(mesh, lambda rank: torch.get_rng_state())]
        return numbers_in([fz.unshard(state), rng, {k: v.clone() for k, v in batch.items()}])

    def result():
        return numbers_in(fz.unshard(trainer.step(state, batch)))

    before, first = observed(), result()
    assert_equal(result(), first)
    for _ in range(2):
        trainer.step(state, other)
    assert_equal(result(), first)
    assert_equal(observed(), before)
