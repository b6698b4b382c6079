"""Each collective equals its plain-array meaning, in value and under every transform."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import grad, jacrev, jvp, vjp, vmap

import fzero as fz
from tests.support import strategies, strict_backend
from tests.support.breadth import examples
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import each_rank, shared_mesh

KINDS = ["all_gather", "reduce_scatter", "psum", "pmean", "pvary", "broadcast", "all_to_all", "ppermute"]


def block(x, dim, count, index):
    step = -(-x.shape[dim] // count)
    start = min(index * step, x.shape[dim])
    return x.narrow(dim, start, min(step, x.shape[dim] - start))


def meaning(kind, options, xs):
    """What each rank of a group gets, from what each gives."""
    n = len(xs)
    if kind == "all_gather":
        return [torch.cat(xs, options["dim"])] * n
    if kind == "reduce_scatter":
        return [block(sum(xs), options["dim"], n, i) for i in range(n)]
    if kind == "all_to_all":
        return [torch.cat([block(x, options["split_dim"], n, i) for x in xs], options["concat_dim"]) for i in range(n)]
    if kind == "ppermute":
        sources = {to: source for source, to in options["pairs"]}
        return [xs[sources[i]] if i in sources else xs[i] * 0 for i in range(n)]
    if kind == "broadcast":
        return [xs[options["source"]]] * n
    return {"psum": [sum(xs)] * n, "pmean": [sum(xs) / n] * n, "pvary": xs}[kind]


@st.composite
def calls(draw, kind):
    """A mesh, one of its axes, the collective's options, and each rank's shape."""
    axes, axis = draw(
        st.sampled_from(
            [
                ({"data": 3}, "data"),
                ({"data": 2}, "data"),
                ({"replica": 2, "data": 2}, "replica"),
                ({"replica": 2, "data": 2}, "data"),
                ({"replica": 2, "data": 2}, ("replica", "data")),
                ({"data": 1}, "data"),
            ]
        )
    )
    mesh = shared_mesh(draw(st.booleans()), **axes)
    ranks = torch.arange(mesh.size).view(*axes.values())
    groups = (
        (ranks.view(1, -1) if isinstance(axis, tuple) else ranks.movedim(list(axes).index(axis), -1))
        .reshape(-1, mesh.size if isinstance(axis, tuple) else axes[axis])
        .tolist()
    )
    count = len(groups[0])
    shape = draw(strategies.shapes.filter(lambda s: s or kind not in ("all_gather", "reduce_scatter", "all_to_all")))
    dims = st.integers(-len(shape), len(shape) - 1) if shape else st.nothing()
    names = {"all_gather": ["dim"], "reduce_scatter": ["dim"], "all_to_all": ["split_dim", "concat_dim"]}
    options = {name: draw(dims) for name in names.get(kind, [])}
    if kind == "broadcast":
        options["source"] = draw(st.integers(0, count - 1))
    if kind == "ppermute":
        options["pairs"] = [pair for pair in enumerate(draw(st.permutations(range(count)))) if draw(st.integers(0, 3))]
    shapes = [list(shape) for _ in range(mesh.size)]
    if joined := {"all_gather": "dim", "all_to_all": "concat_dim"}.get(kind):
        for each in shapes:
            each[options[joined]] = draw(st.integers(0, 4))
    return mesh, axis, groups, options, shapes


def by_group(groups, fn, values):
    results = {}
    for group in groups:
        results |= dict(zip(group, fn([values[rank] for rank in group]), strict=True))
    return [results[rank] for rank in range(len(values))]


def random_like(tensors):
    return [torch.randn_like(tensor) for tensor in tensors]


@pytest.mark.parametrize("kind", KINDS)
@examples(1 / 2)
@given(data=st.data())
def test_values_in_any_dtype_and_tree(kind, data):
    mesh, axis, groups, options, shapes = data.draw(calls(kind))
    dtype = data.draw(st.sampled_from([torch.int64, torch.int16, torch.uint8, torch.complex128, torch.bfloat16]))
    whole_numbers = [strategies.random_tensor(s, torch.int64, i).to(dtype) for i, s in enumerate(shapes)]
    trees = [{"a": torch.randn(shape), "b": (x, None)} for shape, x in zip(shapes, whole_numbers, strict=True)]
    results = each_rank(mesh, lambda rank: getattr(fz, kind)(trees[rank.index], axis, **options))
    for pick in (lambda tree: tree["a"], lambda tree: tree["b"][0]):
        expected = by_group(groups, lambda xs: meaning(kind, options, xs), list(map(pick, trees)))
        assert_close(list(map(pick, results)), expected)
    strict_backend.assert_one_order(each_rank(mesh, strict_backend.report))


@pytest.mark.parametrize("kind", KINDS)
@examples(1 / 2)
@given(data=st.data())
def test_each_is_adjoint_to_its_transpose(kind, data):
    """<f(x), y> = <x, transpose(y)>, where a value that all ranks share counts once."""
    mesh, axis, groups, options, shapes = data.draw(calls(kind))
    count, shared_in, shared_out = len(groups[0]), kind == "pvary", kind in ("psum", "pmean")

    def share(values, shared):
        return by_group(groups, lambda xs: [xs[0]] * count, values) if shared else values

    xs = share([torch.randn(shape) for shape in shapes], shared_in)
    outputs = by_group(groups, lambda xs: meaning(kind, options, xs), xs)
    ys = share(random_like(outputs), shared_out)

    def transposed(rank):
        return vjp(lambda x: getattr(fz, kind)(x, axis, **options), xs[rank.index])[1](ys[rank.index])[0]

    def dot(left, right, shared):
        return sum((a * b).sum() for a, b in zip(left, right, strict=True)) / (count if shared else 1)

    assert_close(dot(xs, each_rank(mesh, transposed), shared_in), dot(outputs, ys, shared_out))


@pytest.mark.long
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "pvary"])
@examples(1 / 3)
@given(data=st.data())
def test_derivatives_to_second_order_and_vmap(kind, data):
    mesh, axis, groups, options, shapes = data.draw(calls(kind))
    xs = [torch.randn(shape) for shape in shapes]
    vs, batches = random_like(xs), [torch.randn(*shape, 2) for shape in shapes]

    def local_loss(x, index):
        y = getattr(fz, kind)(x.sin(), axis, **options)
        return ((fz.pvary(y, axis) if kind in ("psum", "pmean") else y) * (index + 1)).cos().sum()

    def on_rank(rank):
        x, v, batch = (values[rank.index] for values in (xs, vs, batches))

        def f(x):
            return fz.psum(local_loss(x, rank.index), rank.grid.names)

        return {
            "grad": grad(f)(x),
            "jvp": jvp(f, (x,), (v,))[1],
            "jvp of grad": jvp(grad(f), (x,), (v,))[1],
            "grad of grad": grad(lambda x: fz.psum((grad(f)(x) * v).sum(), rank.grid.names))(x),
            "grad of jvp": grad(lambda x: jvp(f, (x,), (v,))[1])(x),
            "jvp of jvp": jvp(lambda x: jvp(f, (x,), (v,))[1], (x,), (v,))[1],
            "vmap of grad": vmap(grad(f), -1, -1)(batch),
            "grad of vmap": grad(lambda b: vmap(f, -1)(b).sum())(batch),
        }

    def whole(xs):
        ys = by_group(groups, lambda xs: meaning(kind, options, xs), [x.sin() for x in xs])
        return sum((y * (index + 1)).cos().sum() for index, y in enumerate(ys))

    gradient, hvp = jvp(grad(whole), (xs,), (vs,))
    per_example = [grad(whole)([batch[..., i] for batch in batches]) for i in range(2)]
    for i, result in enumerate(each_rank(mesh, on_rank)):
        batched = torch.stack([example[i] for example in per_example], -1)
        expected = {
            "grad": gradient[i],
            "jvp": sum((g * v).sum() for g, v in zip(gradient, vs, strict=True)),
            "jvp of jvp": sum((h * v).sum() for h, v in zip(hvp, vs, strict=True)),
            **dict.fromkeys(["jvp of grad", "grad of grad", "grad of jvp"], hvp[i]),
            **dict.fromkeys(["vmap of grad", "grad of vmap"], batched),
        }
        assert_close(result, expected)


def mapped(f, mesh, in_specs=fz.P("data"), out_specs=fz.P("data")):  # noqa: B008
    return lambda *args: fz.unshard(fz.shard_map(f, mesh, in_specs=in_specs, out_specs=out_specs)(*args))


def test_zero_by_hand_has_no_factor_of_the_world_size(mesh):
    w, x = torch.randn(5, 2), torch.randn(6, 5)

    def loss(w, x):
        return (x @ w).tanh().mean()

    sharded_gradient = grad(lambda w, x: fz.pmean(loss(fz.all_gather(w, "data"), x), "data"))
    assert_close(mapped(sharded_gradient, mesh)(w, x), grad(loss)(w, x))


def test_plain_autograd_and_jacrev_work_too(mesh):
    def f(x):
        x = x.requires_grad_()
        fz.all_gather({"x": x, "ids": torch.arange(2)}, "data")["x"].square().sum().backward()
        return x.grad, jacrev(lambda x: fz.all_gather(x, "data"))(x.detach()).T

    x = torch.randn(5)
    assert_close(mapped(f, mesh)(x), (3 * 2 * x, 3 * torch.eye(5)))


def test_a_missing_pvary_raises(mesh):
    def gradient(x):
        return grad(lambda x: fz.psum((fz.psum(x, "data") * x).sum(), "data"))(x)

    with pytest.raises(fz.MismatchError, match=r"test_collectives.py:\d+.*fz.pvary\(x, 'data'\)"):
        mapped(gradient, mesh)(torch.randn(3))


def test_numbers_and_booleans_are_counted(mesh):
    counts = mapped(lambda x: fz.psum((1, x.sum() > 0), "data"), mesh, out_specs=fz.P())(torch.arange(3))
    assert_equal(counts, (torch.tensor(3), torch.tensor(2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fz.psum(x, "model"), r"'model' is not an axis of Mesh\(data=3\)"),
        (lambda x: fz.axis_index(0), "0 is not an axis"),
        (lambda x: fz.all_gather({"a": x, "b": x.sum()}, "data", dim=1), r"x.a: shape \(1,\) has no dim=1\n.*x.b"),
        (lambda x: fz.psum(["text"], "data"), "x.0: a str"),
        (lambda x: fz.broadcast(x, "data", source=3), "source is 3.*Use 0 to 2"),
        (lambda x: fz.ppermute(x, "data", [(0, 1), (2, 1)]), "sends or receives twice"),
        (lambda x: fz.ppermute(x, "data", [0, 1]), "takes pairs"),
    ],
)
def test_bad_arguments(mesh, call, message):
    with pytest.raises(fz.UsageError, match=message):
        mapped(call, mesh)(torch.ones(3))


def test_outside_a_mesh_it_says_where_to_call_it():
    with pytest.raises(fz.UsageError, match=r"inside fz\.shard_map or a loss_fn"):
        fz.psum(torch.ones(1), "data")
