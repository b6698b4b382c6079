"""What only launched processes can do: hold different values, and make different calls."""

import pytest
import torch

import fzero as fz
from tests.support import models, reference
from tests.support.checks import assert_close, assert_equal
from tests.support.meshes import LAUNCHED, shared_mesh


@pytest.fixture
def mesh():
    return shared_mesh(data=LAUNCHED)


def test_a_mesh_takes_all_processes():
    with fz.Mesh(device="cpu") as mesh:
        assert (mesh.shape, mesh.process_count) == ({"data": LAUNCHED}, LAUNCHED)
        assert mesh.process_index == torch.distributed.get_rank()
    with pytest.raises(fz.MeshError, match=f"9 ranks, but WORLD_SIZE is {LAUNCHED}"):
        fz.Mesh(data=9, device="cpu")


@pytest.mark.parametrize("first_rows", [0, 1, 5])
def test_local_batches_of_any_sizes(mesh, stage, first_rows):
    sizes = [first_rows, *range(2, LAUNCHED + 1)]
    params, batch = models.mlp(), models.regression(sum(sizes))
    own = {name: column.split(sizes)[mesh.process_index] for name, column in batch.items()}
    trainer = fz.zero(
        lambda p, b: fz.Loss(models.mse(p, b), aux=b["x"]), fz.optim.sgd(), mesh, stage=stage, microbatches=2
    )
    _, metrics, grads = trainer.gradients(trainer.init(params), fz.local(own))
    assert_close((metrics.loss, fz.unshard(grads)), reference.mean_loss_and_gradients(models.mse, params, batch, 1))
    assert_equal(metrics.aux, batch["x"])


def test_weights_are_rank_0s_and_global_batches_must_match(mesh):
    trainer = fz.zero(lambda w, x: (w * x).mean(), fz.optim.sgd(), mesh)
    state = trainer.init(torch.full((5,), mesh.process_index + 1.0))
    assert_equal(fz.unshard(state.params), torch.ones(5))
    with pytest.raises(fz.MismatchError, match=r"fz\.local"):
        trainer.step(state, torch.full((4, 5), float(mesh.process_index)))
    assert trainer.step(state, torch.ones(4, 5))[1].loss == 1


def test_unshard_on_rank_0_only_raises(mesh):
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh)
    state, batch = trainer.init(models.mlp()), models.regression()
    with pytest.raises(fz.MismatchError, match=r"(?s)rank 0: fz.unshard.*test_launched.py.*All ranks must call"):
        trainer.step(state, batch) if mesh.process_index else fz.unshard(state.params)
    assert trainer.step(state, batch)[0].step == 1


def test_a_bad_local_batch_on_one_rank_raises_on_all(mesh):
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh)
    batch = {"x": torch.ones(2, 4), "y": torch.ones(3 if mesh.process_index == 1 else 2, 4)}
    with pytest.raises(fz.UsageError, match=r"On rank 1: .*unequal numbers of rows"):
        trainer.step(trainer.init(models.mlp()), fz.local(batch))


def test_a_step_leaves_the_programs_tensors_alone(mesh):
    outside, rng = torch.ones((), requires_grad=True), torch.get_rng_state()
    trainer = fz.zero(
        lambda w, x: (w * outside * x.mul_(2) * torch.rand(())).mean(), fz.optim.adamw(), mesh, donate=True
    )
    trainer.step(trainer.init(w := torch.ones(4)), x := torch.ones(4, 4))
    assert_equal((outside.grad, w, x, torch.get_rng_state()), (None, torch.ones(4), torch.ones(4, 4), rng))


def test_each_process_has_its_own_number_of_microbatches(mesh, stage):
    params, batch = models.mlp(), models.regression(11)
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh, stage=stage, microbatches=1 + 2 * mesh.process_index)
    for _ in range(2):
        _, metrics, grads = trainer.gradients(trainer.init(params), batch)
        assert_close((metrics.loss, fz.unshard(grads)), reference.mean_loss_and_gradients(models.mse, params, batch, 1))


def own_descent(lr):
    return fz.optim.Transform(lambda p: (), lambda g, s, p: ({k: -lr * x for k, x in g.items()}, s), elementwise=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda odd: {"optimizer": fz.optim.adamw(0.1 + odd)}, "lr=0.1.*\n.*lr=1.1"),
        (lambda odd: {"optimizer": fz.optim.sgd(lambda count: 0.1 + odd)}, "lr=0.1.*\n.*lr=1.1"),
        (lambda odd: {"optimizer": own_descent(0.1 + odd)}, "checksum_of_operations"),
        (lambda odd: {"clip_norm": 1 + odd}, "clip_norm=1.*\n.*clip_norm=2"),
        (lambda odd: {"seed": int(odd)}, "seed 0.*\n.*seed 1"),
        (lambda odd: {"stage": 2 + odd}, "stage 2.*\n.*stage 3"),
    ],
)
def test_processes_with_different_hyperparameters(mesh, options, message):
    own = {"optimizer": fz.optim.sgd()} | options(mesh.process_index == 1)
    trainer = fz.zero(models.mse, mesh=mesh, donate=True, **own)
    state = trainer.init(params := models.mlp())
    with pytest.raises(fz.MismatchError, match=message):
        trainer.step(state, models.regression())
    assert_equal(fz.unshard(state.params), params)


def test_a_rank_that_leaves_the_loop_for_another_call(mesh):
    trainer = fz.zero(models.mse, fz.optim.sgd(), mesh)
    state = trainer.init(models.mlp())
    with pytest.raises(fz.MismatchError, match=r"rank 1: fz.evaluate"):
        for _ in range(1 if mesh.process_index == 1 else 2):
            state, _ = trainer.step(state, fz.local(models.regression()))
        fz.evaluate(models.mse)(state.params, fz.local(models.regression()))


def test_random_states_are_never_shared(mesh):
    torch.manual_seed(mesh.process_index)
    before = torch.get_rng_state()
    with fz.Mesh(device="cpu") as fresh:
        trainer = fz.zero(lambda w, x: (w * torch.rand(3)).sum(), fz.optim.sgd(), fresh)
        trainer.step(trainer.init(torch.ones(3)), torch.ones(4))
    assert_equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("first_rows", [0, 1, 5])
def test_per_example_grads_of_local_batches(mesh, first_rows):
    sizes = [first_rows, *range(2, LAUNCHED + 1)]
    params, batch = models.mlp(), models.regression(sum(sizes))
    own = fz.local({name: column.split(sizes)[mesh.process_index] for name, column in batch.items()})
    expected = torch.func.vmap(torch.func.grad(models.mse), (None, 0))(params, batch)
    for loss_fn in (models.mse, lambda p, b: b["x"].sum().item() and models.mse(p, b)):
        grads = fz.per_example_grads(loss_fn, microbatches=2)(fz.shard(params, fz.P("data"), mesh), own)
        assert_close(fz.unshard(grads), expected)


def test_a_trace_is_whole_on_every_process_and_shows_in_its_profiler(mesh):
    params = fz.shard({"w": torch.ones(LAUNCHED)}, fz.P("data"), mesh)
    with torch.profiler.profile() as profiler, fz.trace(mesh) as trace:
        fz.unshard(params)
    assert [event.rank for event in trace.events] == list(range(LAUNCHED))
    assert {"fzero: fz.unshard", "fzero.all_gather w"} <= {event.name for event in profiler.events()}
    with pytest.raises(KeyError), fz.trace(mesh):
        raise KeyError
    with fz.trace(mesh) as trace:
        assert "launched processes" in mesh._repr_html_()
    assert trace.events == []


def test_processes_must_give_tree_arithmetic_the_same_values(mesh):
    params = fz.shard({"w": torch.ones(LAUNCHED)}, fz.P("data"), mesh)
    with pytest.raises(fz.MismatchError, match="same seed"):
        fz.randn_like(params, mesh.process_index)
    with pytest.raises(fz.MismatchError, match="the same on every rank"):
        fz.tree_map(lambda w: w * mesh.process_index, params)
    with pytest.raises(fz.UsageError, match="without a launcher"):
        fz.testing.assert_equivalent(models.mse, models.mlp(), models.regression())


@pytest.mark.parametrize("first_count", [0, 3])
def test_each_process_has_its_own_number_of_ready_made_microbatches(mesh, stage, first_count):
    counts = [first_count, *range(1, LAUNCHED)]
    packs = [models.regression(1 + index % 3) for index in range(sum(counts))]
    start = sum(counts[: mesh.process_index])
    own = fz.local(fz.microbatches(packs[start : start + counts[mesh.process_index]]))
    params, batch = models.mlp(), {name: torch.cat([pack[name] for pack in packs]) for name in packs[0]}
    trainer = fz.zero(lambda p, b: fz.Loss(models.mse(p, b), aux=b["x"]), fz.optim.sgd(), mesh, stage=stage)
    _, metrics, grads = trainer.gradients(trainer.init(params), own)
    assert_close((metrics.loss, fz.unshard(grads)), reference.mean_loss_and_gradients(models.mse, params, batch, 1))
    assert_equal(metrics.aux, batch["x"])


def test_lists_and_ready_made_microbatches_must_match_too(mesh):
    trainer = fz.zero(lambda w, x: w.mean(), fz.optim.sgd(), mesh)
    for batch in (fz.rows([{"id": mesh.process_index}] * 4), fz.microbatches([torch.ones(1) * mesh.process_index])):
        with pytest.raises(fz.MismatchError, match=r"fz\.local"):
            trainer.step(trainer.init(torch.ones(2)), batch)


def test_the_check_of_a_loss_moves_no_counter(mesh):
    calls = [0]

    def loss_fn(w, x):
        calls[0] += 1
        return (w * x).sum() / len(x) * calls[0]

    trainer = fz.zero(loss_fn, fz.optim.sgd(0.0), mesh)
    state = trainer.init(torch.ones(()))
    assert_close([trainer.step(state, torch.ones(8))[1].loss for _ in range(3)], [1.0, 2.0, 3.0])


@pytest.mark.parametrize("stage", [1, 3])
def test_all_processes_refuse_a_const_that_has_the_rows_of_one(mesh, stage):
    trainer = fz.zero(lambda w, x, y: (x @ w - y).square().mean(), fz.optim.sgd(), mesh, stage=stage, microbatches=2)
    state = trainer.init(torch.ones(3))
    own = torch.ones(2 if mesh.process_index == 1 else 1, 3)
    with pytest.raises(fz.UsageError, match=r"batch's 2 rows.*consts\.0"):
        trainer.step(state, fz.local(own), fz.local(torch.ones(len(own))))
    with pytest.raises(fz.UsageError, match=rf"batch's {LAUNCHED + 1} rows.*consts\.0"):
        trainer.step(state, fz.local(own), torch.ones(LAUNCHED + 1))
    assert trainer.step(state, fz.local(own[:1]), fz.local(torch.ones(1)))[1].loss == 4


def test_processes_stay_in_step_when_a_const_has_the_size_of_only_ones_batch(mesh):
    trainer = fz.zero(lambda w, x, scale: (x * w * scale).mean(), fz.optim.sgd(), mesh, microbatches=2)
    state = trainer.init(torch.ones(2))
    for larger in (None, 0, 1):
        own = torch.ones(2 if mesh.process_index == larger else 1, 2)
        grads = trainer.gradients(state, fz.local(own), torch.tensor([2.0, 4.0]))[2]
        assert_close(fz.unshard(grads), torch.tensor([1.0, 2.0]))


def test_optaxs_loop(mesh):
    plain, batch, optimizer = models.mlp(), models.regression(), fz.optim.sgd(0.1, 0.9)
    params = fz.shard(plain, fz.P("data"), mesh)
    grads, opt_state = fz.grad(models.mse, frozen="b0")(params, batch), optimizer.init(params)
    moved = fz.optim.apply_updates(params, optimizer.update(grads, opt_state, params)[0])
    expected = {name: plain[name] - 0.1 * grad for name, grad in torch.func.grad(models.mse)(plain, batch).items()}
    assert_close(fz.unshard(moved), expected | {"b0": plain["b0"]})
    with pytest.raises(fz.MismatchError, match=r"lr=0.1.*\n.*lr=1.1"):
        fz.optim.sgd(0.1 + (mesh.process_index == 1), 0.9).update(grads, opt_state, params)


def test_reductions_with_a_side_effect_on_one_process(mesh):
    plain, log, kept = [torch.randn(5) for _ in range(5)], [], []
    tree = fz.shard(plain, fz.P("data"), mesh)

    def normalised(x):
        norm = x.norm().item()
        if mesh.process_index == 0:
            log.append(norm)
        return x / norm

    for fn in (normalised, lambda x: x / x.norm()):
        assert_close(fz.unshard(fz.tree_map(fn, tree)), [x / x.norm() for x in plain])
    assert_close(log, [] if mesh.process_index else [x.norm().item() for x in plain])
    with pytest.raises(fz.RankError, match="ZeroDivisionError"):
        fz.tree_map(lambda x: kept.append(x.sum()) or 1 / 0, tree)
    with pytest.raises(fz.UsageError, match="failed before its reduction had a value"):
        kept[0].item()
