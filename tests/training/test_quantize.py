"""Quantised communication keeps within its stated bounds of unsharded training."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fzero as fz
from tests.support import cases, models, programs, reference, strict_backend
from tests.support.breadth import examples
from tests.support.checks import assert_close, assert_equal
from tests.support.compiler import fresh_compiler
from tests.support.meshes import each_rank, shared_mesh

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore::fzero.TrainingWarning")]

LEVELS = {"int8": 127, "int4": 7}
ROUNDING = 1e-6  # of float32
ALL = fz.Quantize("int8", "int4")
WRAPPERS = ["plain", "gathered", "remat", "remat outside"]

quantizes = st.builds(fz.Quantize, st.sampled_from(["int8", None]), st.sampled_from(["int4", "int8", None]))


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0.0


def weights_as_seen(case, mesh, state, options):
    """The values that each rank's loss_fn gets, with a row for each rank."""
    paths = {index: path for path, index in programs.places(case.nest)}

    def loss_fn(params, x):
        return fz.Loss(x.sum(), aux=[programs.at(params, paths[i])[None].detach().clone() for i in sorted(paths)])

    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh, **options | {"microbatches": 1, "microbatch_size": None})
    return trainer.gradients(state, torch.ones(mesh.size))[1].aux


@examples(2)
@given(case=cases.cases([torch.float64], WRAPPERS), quantize=quantizes, on_two_hosts=st.booleans())
def test_the_gradient_is_that_of_the_rounded_weights_within_its_bound(case, quantize, on_two_hosts):
    check_bound(case, quantize, on_two_hosts, eps=1e-10, floor=1e-12)


@pytest.mark.long
@pytest.mark.parametrize("compute", [torch.bfloat16, torch.float16], ids=str)
@examples(1 / 2)
@given(case=cases.cases([torch.float32], WRAPPERS), quantize=quantizes, on_two_hosts=st.booleans(), wide=st.booleans())
def test_mixed_precision_adds_only_its_own_rounding(compute, case, quantize, on_two_hosts, wide):
    precision, info = fz.Precision(compute, grads="fp32" if wide else compute, loss_scale=16), torch.finfo(compute)
    case = case._replace(options=case.options | {"precision": precision})
    check_bound(case, quantize, on_two_hosts, eps=info.eps, floor=info.smallest_normal)


@pytest.mark.long
@examples(1 / 10)
@given(case=cases.cases([torch.float64], ["gathered", "remat"]), quantize=quantizes, on_two_hosts=st.booleans())
def test_compiled_blocks_keep_the_bound(case, quantize, on_two_hosts):
    case = case._replace(options=case.options | {"compile": True})
    with fresh_compiler(shared_mesh(case.strict, **axes_of(case, on_two_hosts))):
        check_bound(case, quantize, on_two_hosts, eps=1e-10, floor=1e-12)


def axes_of(case, on_two_hosts):
    return {"replica": 2, "data": 2} if on_two_hosts and case.default_specs else case.axes


def check_bound(case, quantize, on_two_hosts, eps, floor):
    """`eps` is the compute dtype's relative rounding, and `floor` its absolute one."""
    axes = axes_of(case, on_two_hosts)
    mesh, values = shared_mesh(case.strict, **axes), cases.initial_values(case)
    options = case.options | {"quantize": quantize, "bitwise": False, "frozen": cases.frozen_of(case)}
    options |= {"specs": None if case.default_specs else cases.specs_of(case)}
    options |= {"hpz": case.seed % 3 > 0} if "replica" in axes else {}
    trainer = fz.zero(cases.loss_fn_of(case), fz.optim.sgd(), mesh, **options)
    state = trainer.init(cases.params_of(case, values))

    rounded = []
    for leaf, value, seen in zip(case.leaves, values, weights_as_seen(case, mesh, state, options), strict=True):
        assert_equal(seen, seen[:1].expand_as(seen))
        is_exact = quantize.weights is None or value.ndim < 2 or leaf.role in ("integer", "buffer")
        if is_exact:
            assert_equal(seen[0], value.to(seen.dtype))
        assert largest(seen[0] - value) <= largest(value) * (1 / 254 + ROUNDING + eps) + floor
        rounded.append(seen[0].to(value.dtype).requires_grad_(leaf.role == "trains"))
    trained = {index: value for index, value in enumerate(rounded) if value.requires_grad}

    uses = []  # each use's gradient may be sent, and rounded, by itself

    def watching(name, f):
        def call(weights, h):
            copies = [weight.clone() for weight in weights]
            for weight, copy in zip(weights, copies, strict=True):
                if weight.requires_grad:
                    copy.register_hook(lambda grad, weight=weight: uses.append((weight, largest(grad))))
            return f(copies, h)

        return call

    for step, rows in ((0, case.rows[0]), (1, case.rows[1]), (1, case.rows[1])):  # the last prefetches
        batch, params = cases.make_batch(case, rows, step), programs.build(case.nest, rounded)
        loss = reference.weighted_loss(
            lambda piece, params=params: programs.loss_and_weight(case.layers, case.masked, watching, params, piece),
            reference.pieces(batch, mesh.size, options["microbatches"], options.get("microbatch_size")),
        )
        uses.clear()
        expected = dict(zip(trained, reference.gradients(loss, list(trained.values())), strict=True))
        _, metrics, grads = trainer.gradients(state, batch)
        assert_close(metrics.loss, loss.item())
        grads = fz.unshard(grads)
        for path, index in programs.places(case.nest):
            if index in trained:
                is_exact = quantize.grads is None or trained[index].ndim < 2 or mesh.size == 1
                share = 0 if is_exact else (1 + 1 / (2 * LEVELS[quantize.grads])) ** 3 - 1 + ROUNDING
                total = sum(size for weight, size in uses if weight is trained[index])
                assert largest(programs.at(grads, path) - expected[index]) <= total * (share + eps) + floor
    if case.strict:
        strict_backend.assert_one_order(each_rank(mesh, strict_backend.report))


@pytest.mark.parametrize("hpz", [False, True])
@pytest.mark.parametrize("axes", [{"replica": 2, "data": 2}, {"data": 2, "replica": 2}], ids=["hosts first", "last"])
def test_numbers_that_the_codes_can_hold_arrive_exactly(stage, axes, hpz):
    """The bound is too wide to show that int4 gradients are summed and placed rightly, so here it is zero."""
    signs = torch.randn(9, 50).sign()
    weights = (127 * signs).float()
    batch = torch.tensor([1.0, 2.0, 4.0, 8.0])[:, None, None] * signs
    mesh = shared_mesh(**axes)
    trainer = fz.zero(lambda w, x: fz.Mean((w * x).sum()), fz.optim.sgd(), mesh, stage=stage, hpz=hpz, quantize=ALL)
    _, metrics, grads = trainer.gradients(trainer.init(weights), batch.float())
    assert metrics.loss == 127 * 450 * 3.75
    assert_equal(fz.unshard(grads), 3.75 * signs.float())


def test_a_checkpoint_holds_the_exact_state_and_resumes_bit_for_bit(stage, tmp_path):
    mesh, params, batch = shared_mesh(replica=2, data=2), models.mlp(2, 20), models.regression(8, 20)
    trainer = fz.zero(models.mse, fz.optim.adamw(), mesh, stage=stage, hpz=True, quantize=ALL)
    fz.save(tmp_path, first := trainer.init(params))
    assert_equal(fz.load(tmp_path).params, params)
    fz.save(tmp_path, state := trainer.step(first, batch)[0])
    resumed, unbroken = (fz.unshard(trainer.step(x, batch)[0].params) for x in (fz.load(tmp_path, first), state))
    assert_equal(resumed, unbroken)


def test_copies_along_replica_stay_equal():
    mesh = shared_mesh(replica=2, data=2)
    trainer = fz.zero(models.mse, fz.optim.sgd(0.1), mesh, quantize=ALL)
    state, _ = trainer.step(trainer.init(models.mlp(2, 20)), models.regression(8, 20))
    copies = fz.shard_map(lambda w: w[None], mesh, in_specs=fz.P("data"), out_specs=fz.P("replica", "data"))
    assert_equal(*fz.unshard(copies(state.params["w0"])))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("hpz", [False, True])
def test_a_gradient_that_is_not_finite_still_skips_the_step(stage, hpz, bad):
    mesh, batch = shared_mesh(replica=2, data=2), torch.ones(4, 8, 40)
    batch[3, 0, 5] = bad  # on the last rank, in the block of the first
    trainer = fz.zero(lambda w, x: fz.Mean((w * x).sum()), fz.optim.sgd(), mesh, stage=stage, hpz=hpz, quantize=ALL)
    state, metrics = trainer.step(trainer.init(torch.ones(8, 40)), batch)
    assert metrics.skipped and state.step == 0


@pytest.mark.parametrize("options", [{"weights": "int4"}, {"weights": True}, {"grads": 8}, {"grads": ["int8"]}])
def test_other_widths_are_refused(options):
    with pytest.raises(fz.UsageError, match=f"Quantize's {next(iter(options))} must be None"):
        fz.Quantize(**options)
