"""Whatever the tree, loss, placement and options, each transform gives what torch.func gives without sharding."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import func

import fzero as fz
from tests.support import cases, programs, reference, strategies, strict_backend
from tests.support.meshes import each_rank, shared_mesh

pytestmark = pytest.mark.filterwarnings("ignore::fzero.TrainingWarning")  # some draws have nothing to train

# Torch's reentrant checkpoint has neither a forward mode nor a second derivative.
HIGHER_ORDER = [name for name in cases.WRAPPERS if name != "reentrant"]


@st.composite
def situations(draw, wrappers=None):
    """A case, and the dtype of any mixed precision."""
    compute = draw(st.sampled_from([None, None, None, torch.bfloat16, torch.float16]))
    return draw(cases.cases([torch.float32 if compute else torch.float64], wrappers)), compute


class Setting:
    """A case on its mesh, and as plain functions of the list of the leaves that train."""

    def __init__(self, case, compute):
        self.case, self.compute, self.values = case, compute, cases.initial_values(case)
        self.mesh = shared_mesh(case.strict, **case.axes)
        self.params = fz.shard(cases.params_of(case, self.values), cases.specs_of(case), self.mesh)
        if offload := case.options["offload"]:  # a trainer's state is where transforms meet offloaded leaves
            trainer = fz.zero(print, fz.optim.sgd(), self.mesh, specs=cases.specs_of(case), offload=offload)
            self.params = trainer.init(self.params).params
        self.trains = [i for i, leaf in enumerate(case.leaves) if leaf.role == "trains"]
        self.primals = [self.values[i] for i in self.trains]
        self.tangents = [
            strategies.random_tensor(x.shape, x.dtype, case.seed + 99 + i) for i, x in enumerate(self.primals)
        ]
        if compute:
            self.tangents = [tangent.to(compute).float() for tangent in self.tangents]
        self.bound = cases.BOUNDS[compute] / 4 if compute else cases.BOUNDS[torch.float64]

    def transformed(self, transform):
        options = {name: self.case.options[name] for name in ("microbatches", "keep_gathered")}
        if transform is fz.per_example_grads:
            options["microbatches"] = options["microbatches"] or 1
        else:
            options["microbatch_size"] = self.case.options.get("microbatch_size")
        precision = self.compute and fz.Precision(self.compute)
        return transform(cases.loss_fn_of(self.case), frozen=cases.frozen_of(self.case), precision=precision, **options)

    def batches(self):
        """The last repeats the one before, so that it prefetches."""
        for step in (0, 1, 1):
            batch = cases.make_batch(self.case, self.case.rows[step], step)
            yield batch, cases.as_given(self.case, batch, self.mesh)
        if self.case.strict:
            strict_backend.assert_one_order(each_rank(self.mesh, strict_backend.report))

    def vector(self):
        """Plain, or sharded in another way than the params."""
        leaves = dict.fromkeys(range(len(self.values))) | dict(zip(self.trains, self.tangents, strict=True))
        tree = programs.build(self.case.nest, leaves)
        return fz.shard(tree, fz.partition(tree, self.mesh), self.mesh) if self.case.default_specs else tree

    def loss(self, primals, batch, ranks=None):
        case, values = self.case, dict(enumerate(self.values)) | dict(zip(self.trains, primals, strict=True))
        for i, leaf in enumerate(case.leaves):
            if self.compute and leaf.role not in ("integer", "buffer"):
                values[i] = values[i] + (values[i].to(self.compute).float() - values[i]).detach()
        params = programs.build(case.nest, values)
        cutting = case.options["microbatches"], case.options.get("microbatch_size")
        pieces = reference.pieces(batch, ranks or self.mesh.size, *cutting)
        return reference.weighted_loss(
            lambda piece: programs.loss_and_weight(case.layers, case.masked, lambda name, f: f, params, piece), pieces
        )

    def grad(self, primals, batch, ranks=None):
        return func.grad(self.loss)(primals, batch, ranks) if primals else []

    def assert_near(self, actual, expected, scale):
        torch.testing.assert_close(actual, expected, rtol=0, atol=self.bound * max(1.0, scale))

    def assert_like_gradients(self, tree, expected, leading=()):
        plain, scale = fz.unshard(tree), math.sqrt(sum(leaf.square().sum() for leaf in expected))
        for path, index in programs.places(self.case.nest):
            if index in self.trains:
                assert programs.at(tree, path).spec == fz.P(*leading, *self.case.leaves[index].spec)
                self.assert_near(programs.at(plain, path), expected[self.trains.index(index)], scale)
            else:
                assert programs.at(tree, path) is None
        assert float(fz.global_norm(tree)) == pytest.approx(scale, abs=10 * self.bound * max(1.0, scale))


@given(situations())
def test_value_and_grad(drawn):
    setting = Setting(*drawn)
    for batch, given_batch in setting.batches():
        loss, grads = setting.transformed(fz.value_and_grad)(setting.params, given_batch)
        setting.assert_near(loss.double(), expected := setting.loss(setting.primals, batch), expected.item())
        setting.assert_like_gradients(grads, setting.grad(setting.primals, batch))


@pytest.mark.long
@given(situations(HIGHER_ORDER))
def test_jvp(drawn):
    setting = Setting(*drawn)
    for batch, given_batch in setting.batches():
        actual = setting.transformed(fz.jvp)(setting.params, setting.vector(), given_batch)
        primals, tangents = ([*leaves, torch.zeros(())] for leaves in (setting.primals, setting.tangents))
        expected = func.jvp(lambda p, batch=batch: setting.loss(p[:-1], batch), (primals,), (tangents,))
        setting.assert_near(tuple(x.double() for x in actual), expected, max(x.abs().item() for x in expected))


@pytest.mark.long
@given(situations(HIGHER_ORDER))
def test_hvp(drawn):
    setting = Setting(*drawn)
    for batch, given_batch in setting.batches():
        actual = setting.transformed(fz.hvp)(setting.params, setting.vector(), given_batch)
        along = (setting.primals,), (setting.tangents,)
        expected = func.jvp(lambda p, batch=batch: setting.grad(p, batch), *along)[1] if setting.trains else []
        setting.assert_like_gradients(actual, expected)


@pytest.mark.long
@given(situations(), st.booleans())
def test_per_example_grads(drawn, mappable):
    case, compute = drawn
    if mappable:  # or most draws would run a row at a time
        layers = [x._replace(routed=False, wrapper=x.wrapper.replace("reentrant", "plain")) for x in case.layers]
        case = case._replace(layers=layers)
    setting = Setting(case, compute)
    for batch, given_batch in setting.batches():
        actual = setting.transformed(fz.per_example_grads)(setting.params, given_batch)
        rows = [setting.grad(setting.primals, row, 1) for row in reference.pieces(batch, 13, 1)]
        expected = [
            torch.stack([row[i] for row in rows]) if rows else leaf.new_zeros(0, *leaf.shape)
            for i, leaf in enumerate(setting.primals)
        ]
        setting.assert_like_gradients(actual, expected, leading=[None])


INSIDE = {
    "grad of inputs": lambda f, p, x: func.grad(f, 1)(p, x).square().mean(),
    "jvp of inputs": lambda f, p, x: func.jvp(lambda x: f(p, x), (x,), (x.cos(),))[1],
    "vmap of inputs": lambda f, p, x: func.vmap(f, (None, 0))(p, torch.stack([x, -x])).prod(),
    "grad of params": lambda f, p, x: f([w - 0.1 * g for w, g in zip(p, func.grad(f)(p, x), strict=True)], -x),
    "jvp of params": lambda f, p, x: func.jvp(lambda p: f(p, x), (p,), ([w.sin() for w in p],))[1],
    "vmap of params": lambda f, p, x: func.vmap(f, (0, None))([torch.stack([w, 2 * w]) for w in p], x).prod(),
}


@given(cases.cases([torch.float64], HIGHER_ORDER), st.sampled_from(list(INSIDE)))
def test_torch_func_inside_a_loss(case, inside):
    nest, layers, transform, rows = case.nest, case.layers, INSIDE[inside], max(case.rows[0], 1)
    leaves = [strategies.random_tensor(leaf.shape, torch.float64, case.seed + i) for i, leaf in enumerate(case.leaves)]

    def loss_with(wrappers):
        def loss_fn(params, batch):
            def f(leaves, x):
                tree, wrap = programs.build(nest, leaves), lambda name, f: wrappers.get(name, lambda f: f)(f)
                return programs.loss_and_weight(layers, False, wrap, tree, batch | {"x": x})[0]

            return transform(f, params, batch["x"])

        return loss_fn

    mesh, batch = shared_mesh(case.strict, **case.axes), cases.make_batch(case, rows, 0)
    pieces, plain = reference.pieces(batch, mesh.size, 1), loss_with({})
    expected, loss = func.grad_and_value(
        lambda p: reference.weighted_loss(lambda piece: (plain(p, piece), len(piece["x"])), pieces)
    )(leaves)
    params = fz.shard(leaves, [leaf.spec for leaf in case.leaves], mesh)
    actual = fz.unshard(fz.value_and_grad(loss_with(cases.WRAPPERS))(params, batch))
    torch.testing.assert_close(actual, (loss, expected), rtol=1e-10, atol=1e-10)
