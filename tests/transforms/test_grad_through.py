"""`grad_through` gives what torch.func.grad gives for the same training, unrolled and unsharded."""

import functools
import gc
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import func, nn

import fzero as fz
from tests.support import cases, optimizers, programs, reference, strict_backend, unrolled
from tests.support.checks import assert_close, assert_equal
from tests.support.launcher import launch
from tests.support.meshes import each_rank, shared_mesh

ADAM = {"eps": 1e-3, "weight_decay": 0.1}
MOMENTUM = {"momentum": 0.9, "weight_decay": 0.1}
OPTIMIZERS = {
    "adamw": (functools.partial(fz.optim.adamw, **ADAM), functools.partial(unrolled.adamw, **ADAM)),
    "sgd": (fz.optim.sgd, unrolled.sgd),
    "momentum": (functools.partial(fz.optim.sgd, **MOMENTUM), functools.partial(unrolled.sgd, **MOMENTUM)),
    "torch's RMSprop": (
        functools.partial(fz.optim.from_torch, torch.optim.RMSprop, eps=1e-2),
        functools.partial(unrolled.rmsprop, eps=1e-2),
    ),
    "torch's AdamW": (
        functools.partial(fz.optim.from_torch, torch.optim.AdamW, foreach=True, **ADAM),
        functools.partial(unrolled.adamw, **ADAM),
    ),
}


def schedule(count):
    return 0.01 * (count % 3)  # a warm-up starts from 0


@pytest.mark.filterwarnings("ignore::fzero.TrainingWarning")  # some draws have nothing to train
@given(
    case=cases.cases([torch.float64], [name for name in cases.WRAPPERS if name != "reentrant"]),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    steps=st.sampled_from([3, 5, 2, 1]),
)
def test_it_equals_unrolled_training(case, optimizer, steps):
    mesh, values, options = shared_mesh(case.strict, **case.axes), cases.initial_values(case), case.options
    trains = [i for i, leaf in enumerate(case.leaves) if leaf.role == "trains"]
    batches = [cases.make_batch(case, case.rows[step % cases.STEPS], step) for step in range(steps)]
    outer, gain = cases.make_batch(case, 4, 99), torch.tensor([1.1, 0.9, 1.2])
    recipe, update = OPTIMIZERS[optimizer]

    def plain_loss(trained, batch, gain):
        params = programs.build(case.nest, dict(enumerate(values)) | dict(zip(trains, trained, strict=True)))
        pieces = reference.pieces(
            batch | {"x": batch["x"] * gain}, mesh.size, options["microbatches"], options.get("microbatch_size")
        )
        loss_and_weight = functools.partial(
            programs.loss_and_weight, case.layers, case.masked, lambda name, f: f, params
        )
        return reference.weighted_loss(loss_and_weight, pieces)

    def final_loss(first, floats, gain, lrs):
        own = [batch | more for batch, more in zip(batches, floats, strict=True)]
        loss_fn = functools.partial(plain_loss, gain=gain)
        last = unrolled.trained(loss_fn, update, first, own, lrs, options["clip_norm"]) if first else first
        return plain_loss(last, outer, 1)

    floats = [{name: batch[name] for name in "xy"} for batch in batches]
    arguments = [values[i] for i in trains], floats, gain, torch.tensor(list(map(schedule, range(steps))))
    (of_params, *expected), value = func.grad_and_value(final_loss, argnums=(0, 1, 2, 3))(*arguments)

    loss_fn, specs = cases.loss_fn_of(case), None if case.default_specs else cases.specs_of(case)
    trainer = fz.zero(
        lambda params, batch, gain: loss_fn(params, batch | {"x": batch["x"] * gain}),
        recipe(schedule),
        mesh,
        specs=specs,
        frozen=cases.frozen_of(case),
        **options,
    )
    state = trainer.init(cases.params_of(case, values))
    const = fz.shard(gain, fz.P("data"), mesh) if case.small_buckets else gain
    result = fz.grad_through(trainer, loss_fn)(state, [cases.as_given(case, x, mesh) for x in batches], outer, const)

    assert_near = functools.partial(torch.testing.assert_close, rtol=1e-8, atol=1e-8, check_dtype=False)
    assert_near(result.value, value, **({} if trains else {"rtol": 1e-6}))
    assert all(grads["mask"] is None for grads in result.batches)
    of_batches = [{name: grads[name] for name in "xy"} for grads in result.batches]
    assert_near([of_batches, fz.unshard(result.consts)[0], result.lrs], expected)
    grads = fz.unshard(result.params)
    for path, index in programs.places(case.nest):
        assert_near(programs.at(grads, path), of_params[trains.index(index)] if index in trains else None)
    if case.strict:
        strict_backend.assert_one_order(each_rank(mesh, strict_backend.report))


def squared_errors(w, batch):
    return ((batch["x"] @ w).tanh() - batch["y"]).square()


def mse(w, batch):
    return squared_errors(w, batch).mean()


def regression(rows):
    return {"x": torch.randn(rows, 5), "y": torch.randn(rows)}


def expected_gradients(loss_fn, update, w, batches, outer, lrs, **options):
    """Of the first weights, the batches and the rates."""

    def final_loss(w, batches, lrs):
        return mse(unrolled.trained(lambda p, b: loss_fn(p[0], b), update, [w], batches, lrs, **options)[0], outer)

    return func.grad(final_loss, argnums=(0, 1, 2))(w, batches, torch.tensor(lrs))


def through(loss_fn, optimizer, mesh, w, batches, outer, *consts, **options):
    trainer = fz.zero(loss_fn, optimizer, mesh, **options)
    result = fz.grad_through(trainer, mse)(trainer.init(w), batches, outer, *consts)
    return result._replace(params=fz.unshard(result.params))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_example_weights_in_a_weighted_mean_with_clipping(mesh, name):
    def weighted(w, batch):
        return (squared_errors(w, batch) * batch["weight"]).sum() / batch["weight"].sum()

    w, outer = torch.randn(5), regression(4)
    batches = [regression(11) | {"weight": torch.rand(11)} for _ in range(4)]
    recipe, update = OPTIMIZERS[name]
    options = {"microbatches": 2, "clip_norm": 0.05}
    result = through(
        lambda w, b: fz.Loss(weighted(w, b), b["weight"].sum()), recipe(0.1), mesh, w, batches, outer, **options
    )
    expected = expected_gradients(weighted, update, w, batches, outer, [0.1] * 4, clip_norm=0.05)
    assert_close((result.params, result.batches, result.lrs), expected)


def test_a_weighted_mean_that_hides_its_weight_is_refused(mesh):
    def weighted(w, batch):
        return (squared_errors(w, batch) * batch["weight"]).sum() / batch["weight"].sum().clamp(min=1)

    batches = [regression(6) | {"weight": torch.ones(6)}]  # with which a step is right
    with pytest.raises(fz.UsageError, match=r"fz.Loss\(mean, weight=mask.sum\(\)\)"):
        through(weighted, fz.optim.sgd(0.1), mesh, torch.randn(5), batches, regression(4))


@pytest.mark.parametrize("spec", [None, pytest.param(fz.P("data"), marks=pytest.mark.long)], ids=str)
def test_so_is_one_whose_weights_are_picked_from_a_const(mesh, spec):
    def picked(w, batch, weights):
        own = weights[batch["index"]]
        return (squared_errors(w, batch) * own).sum() / own.sum()

    def scaled(w, batch, weights):  # all microbatches have this divisor
        return mse(w, batch) / weights.exp().sum()

    w, batch, outer, ones = torch.randn(5), regression(6) | {"index": torch.arange(6)}, regression(4), torch.ones(6)
    problem = fz.optim.sgd(0.1), mesh, w, [batch], outer, ones if spec is None else fz.shard(ones, spec, mesh)
    with pytest.raises(fz.UsageError, match=r"fz.Loss\(mean, weight=mask.sum\(\)\)"):
        through(picked, *problem)
    expected = func.grad(lambda weights: mse(w - 0.1 * func.grad(scaled)(w, batch, weights), outer))(ones)
    assert_close(fz.unshard(through(scaled, *problem).consts), (expected,))


@pytest.mark.long
def test_the_fix_that_an_error_names_keeps_the_gradient(mesh):
    def penalised(w, batch, assigns=False):
        if assigns:
            batch["x"].requires_grad = True
        x = batch["x"].requires_grad_()
        (slope,) = torch.autograd.grad(squared_errors(w, batch).sum(), x, create_graph=True)
        return slope.square().mean()

    def plain(w, batch):
        return func.grad(lambda x: squared_errors(w, batch | {"x": x}).sum())(batch["x"]).square().mean()

    def picked(w, batch, weights):
        return fz.Loss(mse(w, batch), weights[batch["y"].gt(0).long()].sum())

    w, batches, outer = torch.randn(5), [regression(6)], regression(4)
    problem = fz.optim.sgd(0.1), mesh, w, batches, outer
    with pytest.raises(fz.RankError, match=r"write x\.requires_grad_\(\)"):
        through(penalised, *problem, True)
    assert_close(
        through(penalised, *problem).batches, expected_gradients(plain, unrolled.sgd, w, batches, outer, [0.1])[1]
    )
    with pytest.raises(fz.UsageError, match="pass it as a plain tensor"):
        through(picked, *problem, fz.shard(torch.ones(2), fz.P("data"), mesh))


def test_sums_labels_and_soft_labels(mesh):
    def labelled(w, batch):
        logits = batch["x"] * w
        return F.cross_entropy(logits, labels[batch["index"].long()])

    labels = torch.tensor([1, -100, -100, 4, 0, 2, 3])
    w, outer = torch.randn(5), regression(4)
    batches = [regression(7) | {"index": torch.arange(7.0), "soft": torch.rand(7, 5)} for _ in range(2)]
    for plain, wrap in [
        (labelled, lambda loss: loss),
        (lambda w, b: F.cross_entropy(b["x"] * w, b["soft"], reduction="sum"), fz.Sum),
    ]:
        result = through(lambda w, b: wrap(plain(w, b)), fz.optim.sgd(0.1), mesh, w, batches, outer)  # noqa: B023
        assert_close(
            (result.params, result.batches, result.lrs),
            expected_gradients(plain, unrolled.sgd, w, batches, outer, [0.1] * 2),
        )


def test_a_gradient_of_zero_gives_adam_no_nan(mesh):
    w, batches, outer = torch.randn(5), [regression(6) for _ in range(2)], regression(4)
    batches[0]["x"][:, 2] = 0
    result = through(mse, fz.optim.adamw(0.1), mesh, w, batches, outer)
    expected = expected_gradients(mse, unrolled.adamw, w, batches, outer, [0.1] * 2)
    torch.testing.assert_close((result.params, result.batches, result.lrs), expected, rtol=1e-6, atol=1e-8)


def test_an_optimizer_that_divides_by_zero_on_purpose_gives_no_nan():
    problem = shared_mesh(data=1), torch.randn(5), [regression(6) for _ in range(2)], regression(4)
    batched, single = (
        through(mse, fz.optim.from_torch(torch.optim.RAdam, 0.1, foreach=foreach), *problem)
        for foreach in (True, False)
    )
    assert_close((batched.params, batched.batches, batched.lrs), (single.params, single.batches, single.lrs))


def test_an_optimizer_that_hides_from_autograd(mesh):
    class InPlace(torch.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})

        def step(self):
            for p in self.param_groups[0]["params"]:
                nu = self.state[p].setdefault("nu", torch.zeros_like(p.data))
                nu.mul_(0.99).addcmul_(p.grad.data, p.grad.data, value=1 - 0.99)
                p.data.addcdiv_(p.grad.data, nu.pow(0.5).add_(0.01), value=-self.param_groups[0]["lr"])

    w, batches, outer = torch.randn(5), [regression(6) for _ in range(3)], regression(4)
    result = through(mse, fz.optim.from_torch(InPlace, 0.1), mesh, w, batches, outer)
    expected = expected_gradients(mse, functools.partial(unrolled.rmsprop, eps=0.01), w, batches, outer, [0.1] * 3)
    assert_close((result.params, result.batches, result.lrs), expected)


@pytest.mark.long
def test_an_optimizer_that_counts_in_a_float_tensor(mesh):
    def update(grad, count, w):
        return -0.1 * grad / (count + 1), count + 1

    w, batches, outer = torch.randn(5), [regression(6) for _ in range(2)], regression(4)
    result = through(
        mse, fz.optim.Transform(lambda w: torch.zeros(()), update, elementwise=True), mesh, w, batches, outer
    )
    assert_close(
        (result.params, result.batches), expected_gradients(mse, unrolled.sgd, w, batches, outer, [0.1, 0.05])[:2]
    )


def slope_by_differences(f):
    return (f(1e-6) - f(-1e-6)) / 2e-6


@pytest.mark.long
@pytest.mark.parametrize(
    "optimizer",
    [
        fz.optim.chain(fz.optim.adam(0.05, weight_decay=0.1, mask="*weight"), fz.optim.params_ema(0.9)),
        fz.optim.lion(0.05, weight_decay=0.1, lr_scale={"0.*": 0.5}),
        fz.optim.from_torch(optimizers.Momentum, 0.05),
        *(
            fz.optim.from_torch(getattr(torch.optim, name), 0.05)
            for name in ("Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "ASGD")
        ),
    ],
)
def test_a_module_with_dropout_and_attention_matches_differences_of_real_runs(mesh, optimizer):
    model = nn.Sequential(nn.Linear(3, 4), nn.TransformerEncoderLayer(4, 2, 5, activation="gelu", batch_first=True))
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.in_proj_bias.requires_grad_(False)  # that of the keys has a gradient of pure rounding
    params, apply = fz.functional(model)
    batches, direction, outer = torch.randn(3, 5, 4, 3), torch.randn(3, 5, 4, 3), torch.randn(4, 4, 3)

    def loss_fn(params, x):
        return (apply(params, x)[..., :3] - x).square().mean()

    trainer = fz.zero(loss_fn, optimizer, mesh, microbatch_size=2, remat=True, donate=True, seed=3)
    final = fz.evaluate(loss_fn, microbatch_size=2, seed=3)

    def real_run(shift):
        state = trainer.init(params)
        for batch in batches + shift * direction:
            state = trainer.step(state, batch)[0]
        return state

    first = trainer.init(params)
    result = fz.grad_through(trainer, loss_fn)(first, batches, outer)
    assert_equal(fz.unshard(result.state.params), fz.unshard(real_run(0).params))
    assert_equal(fz.unshard(first.params), params)
    slope = slope_by_differences(lambda shift: final(real_run(shift).params, outer))
    torch.testing.assert_close((torch.stack(result.batches) * direction).sum(), slope, rtol=1e-5, atol=1e-8)


def test_rates_that_have_no_one_gradient_give_none(mesh):
    w, batches, outer = torch.randn(5), [regression(6)] * 2, regression(4)
    several = fz.optim.chain(fz.optim.sgd(0.1), fz.optim.scale_by_learning_rate(0.2))
    curved = fz.optim.chain(fz.optim.sgd(0.1), fz.optim.scale_by_adam(eps=0.1))
    for optimizer in (fz.optim.scale(-0.1), several, curved, fz.optim.from_torch(torch.optim.ASGD, 0.1)):
        assert through(mse, optimizer, mesh, w, batches, outer).lrs is None


def test_a_skipped_step_and_no_steps(mesh):
    w, batches, outer = torch.randn(5), [regression(6) for _ in range(3)], regression(4)
    batches[1]["y"][0] = math.nan
    result = through(mse, fz.optim.sgd(0.1), mesh, w, batches, outer)
    of_w, of_batches, of_lrs = expected_gradients(mse, unrolled.sgd, w, batches[::2], outer, [0.1] * 2)
    assert_close((result.params, result.batches[::2], result.lrs[::2]), (of_w, of_batches, of_lrs))
    assert not result.batches[1]["x"].any() and result.lrs[1] == 0 and result.state.step == 2

    result = through(lambda w, b, c, name: mse(w * c, b), fz.optim.sgd(0.1), mesh, w, [], outer, torch.ones(5), "a")
    assert_close((result.params, result.batches, result.consts), (func.grad(mse)(w, outer), [], (torch.zeros(5), None)))


def test_plain_and_sharded_consts_together(mesh):
    def loss_fn(w, batch, prior, strength):
        return mse(w, batch) + strength * (w - prior).square().sum()

    def final_loss(*consts):
        return mse(
            unrolled.trained(lambda p, b: loss_fn(p[0], b, *consts), unrolled.sgd, [w], batches, [0.1] * 3)[0], outer
        )

    w, batches, outer = torch.randn(5), [regression(6) for _ in range(3)], regression(4)
    prior, strength = torch.randn(5), torch.tensor(0.3)
    actual = through(
        loss_fn, fz.optim.sgd(0.1), mesh, w, batches, outer, fz.shard(prior, fz.P("data"), mesh), strength
    ).consts
    assert_close((fz.unshard(actual[0]), actual[1]), func.grad(final_loss, argnums=(0, 1))(prior, strength))


@pytest.mark.long
def test_a_launched_process_may_pass_tensors_from_inference_mode():
    w, batch, outer, teacher = torch.randn(5), regression(6), regression(4), torch.randn(5)

    def loss_fn(w, batch, teacher):
        return mse(w - teacher, batch)

    def program(number):
        with torch.inference_mode():
            inferred, const = fz.tree_map(torch.clone, (batch, teacher))
        with fz.Mesh(device="cpu") as mesh:
            result = through(loss_fn, fz.optim.sgd(0.1), mesh, w, [inferred], outer, const)
        return *result.batches, *result.consts

    expected = func.grad(lambda *inputs: mse(w - 0.1 * func.grad(loss_fn)(w, *inputs), outer), (0, 1))(batch, teacher)
    assert_close(list(launch(program, 2)), [expected] * 2)


def test_batches_that_are_not_cut_by_row(mesh):
    w, batch, outer = torch.randn(5), regression(7) | {"gain": torch.tensor(1.5)}, regression(4)

    def gained(w, batch):
        return mse(w * batch["gain"], batch)

    [expected] = expected_gradients(gained, unrolled.sgd, w, [batch], outer, [0.1])[1]
    listed = batch | {"x": fz.rows(list(batch["x"])), "names": list("abcdefg")}
    loss_fn = lambda w, b: gained(w, b | {"x": torch.stack(b["x"])})  # noqa: E731
    [actual] = through(loss_fn, fz.optim.sgd(0.1), mesh, w, [listed], outer, microbatch_size=2).batches
    assert_close(actual, expected | {"x": list(expected["x"]), "names": None})

    packs = [batch | {name: batch[name][cut] for name in "xy"} for cut in (slice(3), slice(0), slice(3, 7))]
    [actual] = through(gained, fz.optim.sgd(0.1), mesh, w, [fz.microbatches(packs)], outer).batches
    assert_close(torch.cat([each["x"] for each in actual]), expected["x"])
    assert_close(sum(each["gain"] for each in actual), expected["gain"])


def test_a_launched_process_gets_the_gradient_of_its_own_rows():
    w, batches, outer, sizes = torch.randn(5), [regression(9) for _ in range(2)], regression(4), [4, 5]

    def program(number):
        with fz.Mesh(device="cpu") as mesh:
            own = [fz.local({name: x.split(sizes)[number] for name, x in batch.items()}) for batch in batches]
            return [
                through(mse, fz.optim.sgd(0.1), mesh, w, own, outer, microbatch_size=size).batches for size in (None, 3)
            ]

    expected = expected_gradients(mse, unrolled.sgd, w, batches, outer, [0.1] * 2)[1]
    for number, outcome in enumerate(launch(program, 2)):
        assert_close(outcome, [[{name: x.split(sizes)[number] for name, x in each.items()} for each in expected]] * 2)


@pytest.mark.long
def test_the_states_that_it_keeps_grow_with_the_root_of_the_steps():
    mesh = shared_mesh(data=2)

    def counting(w, batch):
        gc.collect(0)
        held = [x for x in gc.get_objects(2) + gc.get_objects(1) if type(x) is fz.Sharded and x.shape == (5,)]
        assert len(held) <= 2 * 8 + 12, len(held)  # a kept state, or a replayed one and its gradient, and cotangents
        return mse(w, batch)

    def rarely(w, batch):
        return (counting if batch["counts"] else mse)(w, batch)

    batches = [regression(2) | {"counts": step in (35, 29)} for step in range(36)]
    assert through(rarely, fz.optim.sgd(0.1), mesh, torch.randn(5), batches, regression(2)).state.step == 36


@pytest.mark.float32
def test_bf16_is_near_float32(mesh):
    def loss_fn(w, batch):
        return mse(w.float(), batch)

    problem = fz.optim.sgd(0.1), mesh, torch.randn(5), [regression(6) for _ in range(3)], regression(4)
    trainer = fz.zero(loss_fn, *problem[:2], precision="bf16")
    narrow = fz.grad_through(trainer, loss_fn)(trainer.init(problem[2]), *problem[3:])
    wide = through(loss_fn, *problem)
    torch.testing.assert_close(
        (fz.unshard(narrow.params), narrow.batches, narrow.lrs), wide[2:4] + wide[5:], rtol=0.05, atol=0.01
    )


@pytest.mark.parametrize(
    ("optimizer", "options", "message"),
    [
        (fz.optim.muon(), {}, "muon.*not elementwise"),
        (fz.optim.from_torch(optimizers.ClippedByLeaf, 0.1), {}, "ClippedByLeaf: it is not elementwise"),
        (fz.optim.from_torch(torch.optim.Adam, 0.1, fused=True), {}, "fused=True"),
        (fz.optim.sgd(), {"compile": True}, "compile=True"),
        (fz.optim.sgd(), {"precision": "fp16"}, "fp16"),
        (fz.optim.sgd(), {"quantize": fz.Quantize(grads="int8")}, "quantize"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(mesh, optimizer, options, message):
    with pytest.raises(fz.UsageError, match=message):
        through(mse, optimizer, mesh, torch.randn(5), [regression(3)], regression(3), **options)


def test_bad_input(mesh):
    w, batch, sgd = torch.randn(5), regression(3), fz.optim.sgd(0.1)
    with pytest.raises(fz.UsageError, match="islice"):
        through(mse, sgd, mesh, w, iter([batch]), batch)
    with pytest.raises(fz.UsageError, match="a batch for each step"):
        through(mse, sgd, mesh, w, batch, batch)
    with pytest.raises(fz.UsageError, match=r"trainer from fz\.zero"):
        fz.grad_through(mse, mse)
    with pytest.raises(fz.UsageError, match="a replay cannot rewind"):
        through(
            lambda w, b: mse(w, b) * (torch.Generator().seed() / 2**64), sgd, shared_mesh(data=1), w, [batch] * 4, batch
        )
    with pytest.raises(fz.UsageError, match=r"weight.detach\(\)"):
        through(lambda w, b: fz.Loss(mse(w, b), w.square().sum()), sgd, mesh, w, [batch], batch)
    with pytest.raises(fz.RankError, match="such as class weights"):
        through(
            lambda w, b, c: F.cross_entropy(b["x"] * w, b["y"].gt(0).long(), c),
            sgd,
            mesh,
            w,
            [batch],
            batch,
            torch.ones(5),
        )


def test_torch_funcs_transforms_on_a_step_point_here(mesh):
    trainer, w, batch = fz.zero(mse, fz.optim.sgd(), mesh), torch.randn(5), regression(3)
    state = trainer.init(w)
    for attempt in (
        lambda: func.grad(lambda w: trainer.step(trainer.init(w), batch)[1].loss)(w),
        lambda: func.grad(lambda batch: torch.tensor(trainer.step(state, batch)[1].loss))(batch),
        lambda: func.grad(lambda batch: fz.evaluate(mse)(state.params, batch))(batch),
        lambda: func.grad(lambda w: fz.global_norm(fz.shard(w, fz.P(), mesh)))(w),
        lambda: func.vmap(trainer.step, in_dims=(None, 0))(state, {name: x[None] for name, x in batch.items()}),
    ):
        with pytest.raises(fz.UsageError, match=r"fz\.grad_through"):
            attempt()
    for transform in (func.grad, func.vmap):  # which raise an error of their own
        with pytest.raises(ValueError, match=r"fz\.grad_through"):
            transform(lambda params: trainer.step(state.replace(params=params), batch)[1].loss)(state.params)
