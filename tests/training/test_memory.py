"""What a rank holds during a step, counted by weak references to storages.

The strict backend is used because Gloo's own threads let go of a buffer at no fixed moment.
"""

import gc

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss
from fzero.sharding.sharded import shard_of
from fzero.training.collectives.zeropp import ZeroPlusPlus
from tests.support import models
from tests.support.compiler import fresh_compiler
from tests.support.launcher import launch
from tests.support.meshes import each_rank, shared_mesh
from tests.support.storages import peaks_of

pytestmark = pytest.mark.sweep

WIDTH = 256  # so that each matrix's gradient travels alone
MATRIX = WIDTH * WIDTH * 8


def step_peaks(loss_fn, params, batch, **options):
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh := shared_mesh(True, data=2), **options)
    state = trainer.init(params)
    return peaks_of(lambda: trainer.step(state, batch), mesh)


def with_input_penalty(params, batch):
    gradient = torch.func.grad(lambda x: models.forward(params, x, fz.gathered(models.layer)).sum())(batch["x"])
    return gradient.square().mean()


LOSSES = {
    "bare": models.mse,
    "gathered": lambda p, b: models.forward(p, b["x"], fz.gathered(models.layer)).mean(),
    "remat": lambda p, b: models.forward(p, b["x"], fz.remat(fz.gathered(models.layer))).mean(),
    "two forwards": lambda p, b: sum(models.forward(p, b[k], fz.gathered(models.layer)).mean() for k in "xy"),
    "inner grad": with_input_penalty,
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("loss", LOSSES)
def test_gathered_bytes_do_not_grow_with_depth(loss):
    batch = models.regression(width=WIDTH)
    shallow, deep = (step_peaks(LOSSES[loss], models.mlp(depth, WIDTH), batch)["gathered"] for depth in (4, 16))
    assert MATRIX <= shallow == deep < 3.1 * MATRIX


@pytest.mark.long
def test_compiled_blocks_keep_no_weight_for_backward():
    batch = models.regression(8, WIDTH)
    with fresh_compiler(shared_mesh(True, data=2)) as graphs:
        peaks = step_peaks(LOSSES["gathered"], models.mlp(16, WIDTH), batch, compile=True)
        assert graphs() and peaks["gathered"] < 3.1 * MATRIX


@pytest.mark.long
@pytest.mark.parametrize("loss", ["bare", "gathered"])
@pytest.mark.parametrize("matrices", [2, 8])
def test_kept_weights_stay_within_their_budget(loss, matrices):
    arguments = LOSSES[loss], models.mlp(16, WIDTH), models.regression(width=WIDTH)
    least, peak = (step_peaks(*arguments, keep_gathered=budget)["gathered"] for budget in (0, matrices * MATRIX))
    assert least < peak <= least + matrices * MATRIX


def test_the_count_sees_the_whole_model_at_stage_2():
    peaks = step_peaks(models.mse, models.mlp(16, WIDTH), models.regression(width=WIDTH), stage=2)
    assert peaks["gathered"] > 16 * MATRIX


class Cyclic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.recurrent = torch.nn.Linear(4, 4), torch.nn.GRU(4, 4)
        self.calls = [self.inner, self.last]

    def last(self, x):
        return self.recurrent(x)[0]

    def forward(self, x):
        return self.calls[1](self.calls[0](x))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_modules_weights_go_with_the_step_and_not_with_the_collector(stage, precision):
    params, apply = fz.functional(Cyclic().float())
    mesh, x = shared_mesh(True, data=2), torch.randn(2, 4).float()
    trainer = fz.zero(
        lambda p, x: apply(p, x).float().sum() / len(x), fz.optim.sgd(), mesh, stage=stage, precision=precision
    )
    state = trainer.init(params)
    assert peaks_of(lambda: trainer.step(state, x), mesh)["gathered"]  # which checks that none is left


@pytest.mark.parametrize("wrap", [fz.gathered, fz.remat])
def test_weights_that_a_wrapped_function_closes_over_go_with_the_step(wrap):
    def loss_fn(params, batch):
        return wrap(lambda x: models.forward(params, x))(batch["x"]).mean()

    assert step_peaks(loss_fn, models.mlp(), models.regression(), stage=1)["gathered"]


def test_a_module_that_is_kept_past_its_step_says_so(stage):
    params, apply = fz.functional(torch.nn.Linear(4, 4))

    def loss_fn(params, x, again):
        rank = fz.runtime.rank.running_rank("a test")
        rank.kept = rank.kept if again else apply.bind(params)
        return rank.kept(x).mean()

    trainer = fz.zero(loss_fn, fz.optim.sgd(), shared_mesh(data=2), stage=stage)
    state, _ = trainer.step(trainer.init(params), torch.randn(2, 4), False)
    with pytest.raises(fz.UsageError, match="kept from an earlier step"):
        trainer.step(state, torch.randn(2, 4), True)


@pytest.mark.long
def test_a_modules_gathered_bytes_are_bounded_in_training_and_under_evaluate():
    def peaks(layers):
        params, apply = fz.functional(GPT(8, 4, 32, layers, heads=2), mesh := shared_mesh(True, data=2))
        tokens = torch.randint(8, (2, 4))

        def loss_fn(params, tokens):
            return next_token_loss(apply(params, tokens), tokens)

        return step_peaks(loss_fn, params, tokens), peaks_of(lambda: fz.evaluate(loss_fn)(params, tokens), mesh)

    assert peaks(4) == peaks(16)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("stage", "frees"), [(1, False), (2, True), (3, True)])
@pytest.mark.parametrize("gather", [fz.gathered, lambda f: f], ids=["gathered", "bare"])
def test_from_stage_2_each_whole_gradient_is_freed_as_backward_makes_it(stage, frees, gather):
    class NoteGradients(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if func is torch.ops.aten.mm.default and result.shape == (WIDTH, WIDTH):
                fz.runtime.rank.running_rank("a test").note("gradients", result)
            return result

    def loss_fn(params, batch):
        fz.runtime.rank.running_rank("a test").cleanup.enter_context(NoteGradients())
        return models.forward(params, batch["x"], gather(models.layer)).mean()

    arguments = loss_fn, models.mlp(12, WIDTH), models.regression(width=WIDTH)
    held = step_peaks(*arguments, stage=stage, microbatches=2)["gradients"]
    assert held <= 3 * MATRIX if frees else held >= 12 * MATRIX


def test_a_state_holds_its_share_and_donation_reuses_it(stage):
    mesh = shared_mesh(data=2)
    trainer = fz.zero(models.mse, fz.optim.adamw(), mesh, stage=stage, donate=True)

    def memory(state):
        def storages(rank, leaves):
            return [(s.data_ptr(), s.nbytes()) for s in (shard_of(leaf).untyped_storage() for leaf in leaves)]

        return each_rank(mesh, storages, [x for x in fz.tree.flatten(state).leaves if isinstance(x, fz.Sharded)])

    state = trainer.init(params := models.mlp())
    before = memory(state)
    assert memory(trainer.step(state, models.regression())[0]) == before
    whole = 3 * sum(leaf.nbytes for leaf in params.values())
    assert [sum(size for _, size in held) for held in before] == [whole // 2 if stage else whole] * 2


@pytest.mark.long
def test_a_kept_exception_holds_no_copy_of_the_weights_under_hpz():
    def program(number):
        def loss_fn(w, x):
            return (x @ w).sum().item() / 0

        trainer = fz.zero(loss_fn, fz.optim.sgd(), fz.Mesh(replica=2, data=2, device="cpu"), hpz=True)
        with pytest.raises(fz.RankError, match="ZeroDivisionError") as kept:
            trainer.step(trainer.init(torch.ones(8, 8)), torch.ones(4, 8))
        return kept is not None and [len(x._secondary) for x in gc.get_objects() if type(x) is ZeroPlusPlus]

    assert launch(program, 4) == [[0]] * 4
