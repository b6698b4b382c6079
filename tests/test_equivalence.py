"""The centre of the suite: whatever the tree, loss, placement and options, fzero trains as plain PyTorch does."""

import functools
import math
import tempfile
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import fzero as fz
from tests.support import optimizers, programs, reference, strategies, strict_backend
from tests.support.checks import assert_equal
from tests.support.compiler import fresh_compiler
from tests.support.meshes import LAUNCHED, each_rank, shared_mesh

pytestmark = pytest.mark.filterwarnings("ignore::fzero.TrainingWarning")  # some draws have nothing to train

STEPS = 3
# On any leaf, relative to the largest magnitude involved (and to 1). The coarsest dtype that trains sets it.
BOUNDS = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, fz.optim.sgd, {"lr": 0.05}),
    "momentum": (torch.optim.SGD, fz.optim.sgd, {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}),
    # With a smaller eps, Adam would turn the rounding of a zero gradient into a visible step.
    "adamw": (torch.optim.AdamW, fz.optim.adamw, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
    "lamb": (optimizers.Lamb, fz.optim.lamb, {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}),
}


class Leaf(NamedTuple):
    shape: tuple
    dtype: torch.dtype
    role: str  # "trains", or how it is frozen
    spec: fz.P


class Case(NamedTuple):
    axes: dict
    strict: bool
    leaves: list
    nest: object
    layers: list
    masked: bool
    local: bool
    rows: list
    default_specs: bool
    optimizer: str
    declared: str  # how the optimizer is presented
    resume: tuple | None  # another mesh and stage, for the last step
    options: dict
    seed: int


@st.composite
def cases(draw, dtypes):
    axes = draw(strategies.mesh_shapes)
    leaves = []
    for _ in range(draw(st.integers(1, 6))):
        shape = draw(st.one_of(st.tuples(st.integers(1, 7), st.integers(1, 4)), strategies.shapes))
        role = draw(st.sampled_from([*["trains"] * 6, "parameter", "glob", "integer", "buffer"]))
        dtype = torch.int64 if role == "integer" else draw(st.sampled_from(dtypes))
        leaves.append(Leaf(shape, dtype, role, draw(strategies.specs(len(shape), axes))))
    tied = draw(st.lists(st.integers(0, len(leaves) - 1), max_size=2))
    nest = draw(strategies.nests(draw(st.permutations([*range(len(leaves)), *tied]))))
    layer = st.builds(
        programs.Layer,
        st.sampled_from(["matmul", "slice", "flat"]),
        st.lists(st.sampled_from([path for path, _ in programs.places(nest)]), min_size=1, max_size=3),
        st.sampled_from(list(WRAPPERS)),
        st.booleans(),
    )
    options = {
        "stage": draw(st.sampled_from([3, 2, 1, 0, 3])),
        "microbatches": draw(st.integers(1, 3)),
        "clip_norm": draw(st.sampled_from([None, 0.05, 100.0])),
        "donate": draw(st.booleans()),
        "keep_gathered": draw(st.sampled_from([0, 100, math.inf])),
    }
    return Case(
        axes=axes,
        strict=not LAUNCHED and draw(st.booleans()),
        leaves=leaves,
        nest=nest,
        layers=draw(st.lists(layer, min_size=1, max_size=5)),
        masked=draw(st.booleans()),
        local=draw(st.booleans()),
        rows=draw(st.lists(st.sampled_from([7, 12, 5, 3, 2, 1, 13, 0]), min_size=STEPS, max_size=STEPS)),
        default_specs=draw(st.booleans()),
        optimizer=draw(st.sampled_from(list(OPTIMIZERS))),
        declared=draw(st.sampled_from(["as it is", "as it is", "whole", "elementwise", "partitioned"])),
        resume=None if LAUNCHED else draw(st.none() | st.tuples(strategies.mesh_shapes, st.integers(0, 3))),
        options=options,
        seed=draw(strategies.seeds),
    )


WRAPPERS = {
    "gathered": fz.gathered,
    "plain": lambda f: f,
    "remat": fz.remat,
    "remat outside": lambda f: fz.remat(fz.gathered(f)),
    "remat inside": lambda f: fz.gathered(fz.remat(f)),
    "reentrant": lambda f: lambda w, h: checkpoint(functools.partial(fz.gathered(f), w), h, use_reentrant=True),
}


def make_batch(case, rows, step):
    generator = torch.Generator().manual_seed(case.seed + step)
    return {
        "x": torch.randn(rows, programs.WIDTH, generator=generator),
        "y": torch.randn(rows, programs.WIDTH, generator=generator),
        "mask": torch.randint(3, (rows,), generator=generator),
        "route": torch.randint(3, (rows, len(case.layers)), generator=generator),
    }


def make_trainer(case, values):
    """The mesh, the trainer and its first state."""
    layers, masked = case.layers, case.masked

    def loss_fn(params, batch):
        loss, weight = programs.loss_and_weight(layers, masked, lambda name, f: WRAPPERS[name](f), params, batch)
        return fz.Loss(loss, weight) if masked else loss

    marks = {"parameter": lambda x: nn.Parameter(x, requires_grad=False), "buffer": nn.Buffer}
    params = [marks.get(leaf.role, torch.clone)(value) for leaf, value in zip(case.leaves, values, strict=True)]
    last_paths = {index: ".".join(map(str, path)) or "*" for path, index in programs.places(case.nest)}
    _, recipe, hyperparameters = OPTIMIZERS[case.optimizer]
    optimizer = recipe(**hyperparameters)
    declarations = {
        "as it is": optimizer,
        "whole": fz.optim.Transform(optimizer.init, optimizer.update),
        "elementwise": fz.optim.Transform(optimizer.init, optimizer.update, elementwise=optimizer.elementwise),
        "partitioned": fz.optim.partition({True: optimizer, False: optimizer}, lambda path, leaf: leaf.numel() > 4),
    }
    mesh = shared_mesh(case.strict, **case.axes)
    trainer = fz.zero(
        loss_fn,
        declarations[case.declared],
        mesh,
        specs=None if case.default_specs else programs.build(case.nest, [leaf.spec for leaf in case.leaves]),
        frozen=[path for index, path in last_paths.items() if case.leaves[index].role == "glob"],
        **case.options,
    )
    return mesh, trainer, trainer.init(programs.build(case.nest, params))


def initial_values(case):
    return [strategies.random_tensor(leaf.shape, leaf.dtype, case.seed + i) for i, leaf in enumerate(case.leaves)]


def check_case(case, cast=lambda leaf, value: value, bound=None):
    values = initial_values(case)
    mesh, trainer, state = make_trainer(case, values)
    trains = [leaf.role == "trains" for leaf in case.leaves]
    trained = [value.requires_grad_() for value, yes in zip(values, trains, strict=True) if yes]
    oracle_class, _, hyperparameters = OPTIMIZERS[case.optimizer]
    oracle = oracle_class(trained or [torch.zeros(1)], **hyperparameters)
    bound = bound or max((BOUNDS[value.dtype] for value in trained), default=1e-10)

    def plain_loss(piece):
        params = programs.build(case.nest, list(map(cast, case.leaves, values)))
        return programs.loss_and_weight(case.layers, case.masked, lambda name, f: f, params, piece)

    def assert_near(actual, expected, scale):
        torch.testing.assert_close(actual, expected, rtol=0, atol=bound * max(1.0, scale))

    for step, rows in enumerate(case.rows):
        if case.resume and step == STEPS - 1:
            axes, stage = case.resume
            case = case._replace(axes=axes, default_specs=True, options=case.options | {"stage": stage})
            mesh, trainer, like = make_trainer(case, initial_values(case))
            with tempfile.TemporaryDirectory() as folder:
                fz.save(folder, state)
                state = fz.load(folder, like)
        batch = make_batch(case, rows, step)
        loss = reference.weighted_loss(plain_loss, reference.pieces(batch, mesh.size, case.options["microbatches"]))
        for value, grad in zip(trained, reference.gradients(loss, trained), strict=True):
            value.grad = grad
        norm = math.sqrt(sum(value.grad.double().square().sum() for value in trained))

        if case.local:
            batch = fz.local({k: x.tensor_split(mesh.process_count)[mesh.process_index] for k, x in batch.items()})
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
        for path, index in programs.places(case.nest):
            if trains[index]:
                assert_near(programs.at(params, path), values[index].detach(), 1.0)
                if "precision" in case.options:  # or their last bits would soon round to different 16-bit weights
                    values[index].data.copy_(programs.at(params, path))
            else:
                assert_equal(programs.at(params, path).data, values[index])

    if case.strict:
        strict_backend.assert_one_order(each_rank(mesh, strict_backend.report))


@settings(max_examples=settings().max_examples * (1 if LAUNCHED else 5))
@given(cases([torch.float64]))
def test_training_equals_unsharded_in_float64(case):
    check_case(case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_training_stays_within_the_bound_of_other_dtypes(dtype, data):
    case = data.draw(cases([dtype, torch.float32, torch.float64]))
    if dtype == torch.float16 and case.optimizer in (
        "adamw",
        "lamb",
    ):  # its second moment underflows in torch.optim too
        case = case._replace(optimizer="momentum")
    check_case(case)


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


@settings(max_examples=settings().max_examples // 5)
@given(cases([torch.float64]))
def test_compiled_training_equals_unsharded(case):
    layers = [layer._replace(wrapper="gathered") if layer.wrapper == "plain" else layer for layer in case.layers]
    case = case._replace(layers=layers, resume=None, options=case.options | {"compile": True})
    with fresh_compiler(shared_mesh(case.strict, **case.axes)):
        check_case(case)


@given(cases([torch.float64, torch.float32]))
def test_a_step_is_pure(case):
    """It changes no argument and no RNG, and repeats bit for bit whatever the ranks have run in between."""
    case = case._replace(options=case.options | {"donate": False})
    mesh, trainer, state = make_trainer(case, initial_values(case))
    batch, other = make_batch(case, case.rows[0], 0), make_batch(case, case.rows[1], 1)

    def observed():
        rng = [torch.get_rng_state(), *each_rank(mesh, lambda rank: torch.get_rng_state())]
        return fz.tree.flatten([fz.unshard(state), rng, {k: v.clone() for k, v in batch.items()}]).leaves

    def result():
        return fz.tree.flatten(fz.unshard(trainer.step(state, batch))).leaves

    before, first = observed(), result()
    assert_equal(result(), first)
    for _ in range(2):
        trainer.step(state, other)
    assert_equal(result(), first)
    assert_equal(observed(), before)
