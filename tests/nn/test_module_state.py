"""What a module remembers between calls is carried to the next step, or refused."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fzero as fz
from fzero.training.module_state.watch import BoundModules, ChangeRecorder
from tests.support.checks import assert_close
from tests.support.compiler import fresh_compiler
from tests.support.meshes import each_rank, shared_mesh
from tests.support.modules import assert_trains_as_plain, mean_sine


class Centred(nn.Linear):
    """Its updates are linear in the batch, so the mean over the ranks is exact."""

    def __init__(self, update):
        super().__init__(4, 4)
        self.update, self.centre = update, nn.Buffer(torch.zeros(4))

    def forward(self, x):
        h = super().forward(x)
        result = h - self.centre
        self.update(self, 0.5 * self.centre + 0.5 * h.detach().mean(0))
        return result


def assign_data(module, value):
    module.centre.data = value


def assign_and_go_on(module, value):
    module.centre = value / 4
    module.centre.data = module.centre * 2
    module.centre.mul_(2)


UPDATES = [assign_data, assign_and_go_on, lambda module, value: module.centre.data.copy_(value)]


@pytest.mark.parametrize("update", UPDATES)
def test_a_buffer_that_is_set_through_data(mesh, update):
    assert_trains_as_plain(lambda: Centred(update), mesh)


@pytest.mark.long
@pytest.mark.parametrize("update", UPDATES[::2])
def test_a_buffer_that_compiled_code_sets_through_data(update):
    with fresh_compiler(mesh := shared_mesh(data=2)):
        assert_trains_as_plain(lambda: Centred(update), mesh, compile=True)


def test_a_composable_checkpoint_recomputes(mesh):
    from torch.distributed._composable import checkpoint

    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
        checkpoint(model[1])
        return model

    def loss(model, x):
        h = model(x)
        assert h.grad_fn._raw_saved_result.unpack_hook is not None
        return h.sin().mean()

    assert_trains_as_plain(build, mesh, loss)


class Stateful(nn.Linear):
    """`act(module, h)` gives the output."""

    def __init__(self, act, **attributes):
        super().__init__(4, 4)
        self.act = act
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.act(self, super().forward(x))


def ramp(module, h):
    module.memo += 1
    return h * min(1.0, float(module.memo) / 4)


def switch_late(module, h):
    module.memo += 1
    return h * 2 if module.memo == 1000 else h


def ramp_late(module, h):
    module.memo += 1
    return h * (1 + torch.tensor(module.memo - 1000.0).clamp(0, 1))


def count_in_a_dict(module, h):
    module.memo["calls"] += 1
    return h * 2 if module.memo["calls"] % 50 == 0 else h


def track_mean(module, h):
    module.memo.data.lerp_(h.detach().mean(0), 0.001)
    return h


def track_mean_from_the_first_batch(module, h):
    mean = h.detach().mean(0)
    module.memo = mean if module.memo is None else 0.9 * module.memo + 0.1 * mean
    return h


def carry_hidden_state(module, h):
    h = h if module.memo is None else h + module.memo[0]
    module.memo = (h.detach(),)
    return h


def skip_the_first(module, h):
    was_first, module.memo = module.memo, False
    return h / 2 if was_first else h


def draw_once(module, h):
    if module.memo is None:
        module.memo = torch.randn(4)
    return h * module.memo


def keep_a_queue(module, h):
    module.memo.append(h.detach())
    return h + sum(module.memo)


STATES = {
    "a counter": (ramp, 0),
    "a counter in a tensor": (ramp, torch.zeros(())),
    "a non-persistent counter": (ramp, nn.Buffer(torch.tensor(0), persistent=False)),
    "a switch at step 1000": (switch_late, 0),
    "a ramp from step 1000": (ramp_late, 0),
    "a counter in a dict": (count_in_a_dict, {"calls": 0}),
    "a slow mean that training does not read": (track_mean, nn.Buffer(torch.ones(4).double(), persistent=False)),
    "a mean from the first batch": (track_mean_from_the_first_batch, None),
    "a hidden state": (carry_hidden_state, None),
    "a flag": (skip_the_first, True),
    "a draw that is made once": (draw_once, None),
    "a queue": (keep_a_queue, []),
}


@pytest.mark.sweep(6)
@pytest.mark.parametrize("name", STATES)
def test_state_outside_params_is_refused_each_time(mesh, name):
    act, start = STATES[name]
    params, apply = fz.functional(nn.Sequential(Stateful(act, memo=start)))
    trainer = fz.zero(lambda p, x: mean_sine(apply.bind(p), x), fz.optim.sgd(), mesh)
    state = trainer.init(params)
    for _ in range(2):
        with pytest.raises(fz.UsageError, match=r"(?s)\n  0\.memo\n.*persistent buffer"):
            trainer.step(state, torch.randn(6, 4))


def test_state_on_one_rank_is_refused_beside_a_collective(mesh, stage):
    def act(module, h):
        h = h + fz.pmean(h, "data")
        return ramp(module, h) if fz.axis_index("data") == 2 else h

    with pytest.raises(fz.UsageError, match="memo"):
        assert_trains_as_plain(lambda: Stateful(act, memo=0), mesh, stage=stage)


def cache_a_table(module, h):
    if h.shape[1] > module.length:
        module.length, module.table = h.shape[1], torch.arange(h.shape[1]).cos()
    module.table = module.table.to(h.dtype)
    return h * module.table


def keep_for_inspection(module, h):
    module.last, module.norm, module.noisy = h, h.norm().item(), nn.functional.dropout(h.detach())
    module.features.append(h)
    module.calls += 1
    return h


def use_scratch(module, h):
    module.scratch[:2] = h.detach()[0, :2]
    return h + 0 * module.scratch


HARMLESS = {
    "a table": lambda: Stateful(cache_a_table, length=0, table=None),
    "values to inspect": lambda: Stateful(keep_for_inspection, features=[], calls=0),
    "scratch memory": lambda: Stateful(use_scratch, scratch=nn.Buffer(torch.zeros(4), persistent=False)),
    "weight norm": lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
    "an RNN": lambda: nn.GRU(4, 4),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.long), 3])
def test_caches_are_not_refused(mesh, stage, name):
    def loss(model, x):
        return (model(x[None])[0] if name == "an RNN" else model(x)).sin().mean()

    assert_trains_as_plain(HARMLESS[name], mesh, loss, stage=stage)


@pytest.mark.long
def test_dynamic_rotary_tables_are_not_refused():
    from transformers import LlamaConfig, LlamaForCausalLM

    def build():
        sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        return LlamaForCausalLM(
            LlamaConfig(**sizes, num_hidden_layers=1, max_position_embeddings=4, rope_parameters=rope)
        )

    def loss(model, ids):
        return model(ids, output_hidden_states=True).logits.sin().mean()

    # Llama's norms work in float32, which rounds alike only if the ranks' shares are a power of two.
    assert_trains_as_plain(build, shared_mesh(data=2), loss, batches=[torch.randint(11, (4, n)) for n in (6, 9)])


def test_the_check_runs_once(mesh, tmp_path):
    def loss(model, x):
        if fz.axis_index("data") == 0:
            with open(tmp_path / "runs", "a") as file:
                file.write("|")
        return mean_sine(model, x)

    params, apply = fz.functional(HARMLESS["a table"]())
    trainer = fz.zero(lambda p, x: loss(apply.bind(p), x), fz.optim.sgd(), mesh)
    state, runs = trainer.init(params), []
    for _ in range(11):
        state, _ = trainer.step(state, torch.randn(3, 4))
        runs.append(len((tmp_path / "runs").read_text()))
    assert runs[0] > 1 and runs[-1] == runs[0] + 10


def store_penalty(module, h):
    module.penalty = 1e-9 * h.exp().mean()
    return h


def count_calls(module, h):
    module.penalty += 1
    return h


@pytest.mark.parametrize(
    ("act", "attributes"), [(store_penalty, {"penalty": 0.0}), (store_penalty, {}), (count_calls, {"penalty": 0})]
)
def test_a_value_read_from_the_original_module_is_refused(mesh, act, attributes):
    def loss_fn(params, x):
        return apply(params, x).mean() + sum(getattr(layer, "penalty", 0) for layer in model)

    params, apply = fz.functional(model := nn.Sequential(Stateful(act, **attributes)))
    trainer = fz.zero(loss_fn, fz.optim.sgd(), mesh)
    with pytest.raises(fz.UsageError, match=r"(?s)0\.penalty.*apply\.bind"):
        trainer.step(trainer.init(params), torch.randn(6, 4))


def list_penalties(module, h):
    module.penalties.clear()
    module.penalties.append(h.exp().mean())
    return h


def test_a_list_read_from_the_original_module_is_refused(mesh):
    params, apply = fz.functional(model := Stateful(list_penalties, penalties=[]))
    trainer = fz.zero(lambda p, x: apply(p, x).mean() + sum(model.penalties), fz.optim.sgd(), mesh)
    with pytest.raises(fz.UsageError, match=r"(?s)penalties.*apply\.bind"):
        trainer.step(trainer.init(params), torch.randn(6, 4))


def test_the_check_leaves_no_trace_in_what_copies_share(mesh):
    def log(module, h):
        module.logs["features"].append(h.detach())
        module.last = h
        return h

    def count(rank):
        params, apply = fz.functional(model := Stateful(log, logs={"features": []}))
        recorder = rank.call_state(BoundModules).observer = ChangeRecorder({})
        apply(params, torch.ones(4))
        during = len(model.logs["features"])
        recorder.restore()
        return during, len(model.logs["features"])

    assert each_rank(mesh, count)[0] == (1, 0)


def test_a_penalty_may_be_read_from_the_bound_module_and_from_a_teacher(mesh):
    teacher = Stateful(store_penalty).requires_grad_(False)

    def loss(model, x):
        return (model(x) - teacher(x)).square().mean() + 1e9 * (model.penalty + teacher.penalty)

    assert_trains_as_plain(lambda: Stateful(store_penalty), mesh, loss)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(), nn.Dropout())


CHANGES = {
    "a hook": lambda model: model[0].register_forward_hook(lambda module, args, output: 2 * output),
    "a hook is removed": lambda model: model.handle.remove(),
    "an attribute": lambda model: setattr(model[1], "negative_slope", 0.5),
    "a layer without weights": lambda model: model.__setitem__(1, nn.Tanh()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_functional_takes_effect(mesh, name):
    model, x = layers().eval(), torch.randn(3, 4)
    model.handle = model.register_forward_pre_hook(lambda module, args: args[0] + 1)
    params, apply = fz.functional(model)
    twin, sharded, before = apply.eval(), fz.shard(params, fz.P(), mesh), model(x)
    CHANGES[name](model)
    expected = model(x)
    model.train()
    assert not torch.equal(before, expected)
    assert_close([fz.evaluate(apply)(sharded, x), twin(params, x)], [expected, expected])


@pytest.mark.parametrize(
    "change", [lambda model: model.__setitem__(0, nn.Linear(4, 4)), lambda model: model.__setitem__(0, nn.Tanh())]
)
def test_a_change_of_weights_after_functional_is_refused(mesh, change):
    params, apply = fz.functional(model := layers(), mesh)
    change(model)
    with pytest.raises(fz.UsageError, match=r"(?s)\n  0.*Call fz\.functional after"):
        fz.evaluate(apply)(params, torch.ones(3, 4))


def test_a_change_inside_the_loss_takes_effect(mesh):
    def output(forward, x, slope):
        model[1].negative_slope = slope
        with model[0].register_forward_hook(lambda module, args, output: -output.abs()):
            return forward(x)

    model, x = layers().eval(), torch.randn(3, 4)
    params, apply = fz.functional(model, mesh)
    evaluate = fz.evaluate(lambda p, x, slope: output(lambda x: apply(p, x), x, slope))
    results = [evaluate(params, x, slope) for slope in (0.5, 0.25)]
    assert_close(results, [output(model, x, slope) for slope in (0.5, 0.25)])


def test_a_second_functional_keeps_both_versions():
    model, x = nn.LeakyReLU(0.25), -torch.ones(())
    _, first = fz.functional(model)
    model.negative_slope = 0.5
    _, second = fz.functional(model)
    model.negative_slope = 0.75
    model.register_forward_hook(lambda module, args, output: 10 * output)
    assert (first({}, x), second({}, x)) == (-0.25, -5)


def test_apply_does_not_keep_the_module_alive():
    model = layers()
    _, apply = fz.functional(model)
    weight = weakref.ref(model[0].weight)
    del model, _
    gc.collect()
    assert weight() is None and apply is not None


@pytest.mark.sweep(2)
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_cast_of_the_module_that_changes_nothing(mesh, stage):
    class Router(nn.Linear):
        def forward(self, x):
            return nn.Linear.forward(self.to(self.computes_in), x)

    def build(dtype=torch.float64):
        router = Router(4, 4, dtype=dtype)
        router.computes_in = dtype
        return router

    assert_trains_as_plain(build, mesh, stage=stage)
    params, apply = fz.functional(router := build(torch.float32))
    trainer = fz.zero(lambda p, x: apply(p, x).mean(), fz.optim.sgd(), mesh, stage=stage, precision="bf16")
    x = torch.randn(3, 4, dtype=torch.float32)
    assert trainer.step(trainer.init(params), x)[1].loss == pytest.approx(router(x).mean().item(), abs=0.02)
