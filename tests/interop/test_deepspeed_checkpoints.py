"""`load_deepspeed`, on checkpoints that real DeepSpeed wrote: committed ones, and in the long tests fresh ones."""

import json
import os
import shutil

import pytest
import torch
from torch import nn

import fzero as fz
from tests.interop import deepspeed_runs as runs
from tests.interop.deepspeed_runs import COMMITTED, COMMITTED_RUNS, Run
from tests.support.checks import assert_equal
from tests.support.launcher import launch
from tests.support.meshes import shared_mesh
from tests.support.processes import output_of, python

TOLERANCES = {None: 1e-5, "fp16": 3e-3, "bf16": 2e-2}
FIELDS = {"exp_avg": "mu", "exp_avg_sq": "nu"}


@pytest.fixture(autouse=True)
def _float32(_seeded_float64):
    torch.set_default_dtype(torch.float32)


def trainer_and_like(run, mesh, **options):
    """As the run went on, for a model that has no weights."""

    def decays(path, leaf):
        return leaf.ndim == 2

    if run.optimizer == "adamw":
        optimizer = fz.optim.adamw(runs.rate, eps=runs.EPS, weight_decay=runs.DECAY, mask=decays)
    elif run.optimizer == "lion":
        optimizer = fz.optim.lion(runs.rate, weight_decay=runs.DECAY, mask=decays)
    else:
        decay = fz.optim.add_decayed_weights(runs.DECAY, decays)
        optimizer = fz.optim.chain(decay, fz.optim.sgd(runs.rate, runs.MOMENTUM))
    with torch.device("meta"):
        params, apply = fz.functional(runs.Model())
    precision = run.precision and fz.Precision(run.precision, hysteresis=2)
    trainer = fz.zero(apply, optimizer, mesh, precision=precision, **options)
    return trainer, trainer.init(params)


def assert_holds(tree, expected):
    assert_equal(
        {name: tree[name].data.float() for name in expected}, {k: torch.tensor(x).float() for k, x in expected.items()}
    )


def check(folder, run, mesh, **options):
    expected = json.loads((folder / "expected.json").read_text())
    trainer, like = trainer_and_like(run, mesh, **options)
    state = fz.load_deepspeed(folder, like)
    assert list(map(repr, fz.tree.flatten(state.params).leaves)) == list(map(repr, fz.tree.flatten(like.params).leaves))
    plain = fz.unshard(state)
    assert_holds(plain.params, expected["params"])
    for key in expected["moments"].keys() & FIELDS if run.optimizer == "adamw" else ():
        assert_holds(getattr(plain.opt_state, FIELDS[key]), expected["moments"][key])
    assert (state.step, state.loss_scale and state.loss_scale.scale) == (expected["step"], expected["scale"])

    tolerance = TOLERANCES[run.precision]
    for number, loss in enumerate(expected["losses"], run.steps):
        state, metrics = trainer.step(state, runs.batch(number))
        assert metrics.loss == pytest.approx(loss, rel=tolerance)
    final = fz.unshard(state.params)
    for name, values in expected["final"].items():
        torch.testing.assert_close(final[name], torch.tensor(values), rtol=0, atol=tolerance)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", COMMITTED_RUNS)
@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ({"data": 3}, {"stage": 3}),
        ({"data": 2}, {"stage": 0, "offload": "cpu"}),
        ({"replica": 2, "data": 2}, {"stage": 1, "hpz": True}),
    ],
    ids=["3 ranks", "stage 0", "hpz"],
)
def test_a_run_goes_on_as_it_did_under_deepspeed(name, axes, options):
    check(COMMITTED / name, COMMITTED_RUNS[name], shared_mesh(**axes), **options)


def test_under_a_launcher():
    def program(number):
        torch.set_default_dtype(torch.float32)
        with fz.Mesh(device="cpu") as mesh:
            check(COMMITTED / "stage3_fp16", COMMITTED_RUNS["stage3_fp16"], mesh)
            with pytest.raises(fz.CheckpointError, match=r"On rank 1: .*nowhere"):
                like = trainer_and_like(COMMITTED_RUNS["stage1_fp32"], mesh)[1]
                fz.load_deepspeed(COMMITTED / ("stage1_fp32", "nowhere")[number], like)

    assert launch(program, 2) == [None, None]


@pytest.mark.parametrize("name", COMMITTED_RUNS)
def test_without_like_it_gives_plain_tensors(name):
    expected = json.loads((COMMITTED / name / "expected.json").read_text())
    state = fz.load_deepspeed(COMMITTED / name / "global_step7")
    assert_holds(state.params, expected["params"])
    for key, moments in expected["moments"].items():
        assert_holds(state.opt_state[key], moments)
    assert state.params.keys() == expected["params"].keys() and isinstance(state.params["mix"], nn.Buffer)


def test_the_loss_scale_comes_with_its_counts():
    """Two steps overflowed, of which the first was forgiven. DeepSpeed does not count the next towards a doubling."""
    state = fz.load_deepspeed(COMMITTED / "stage3_fp16")
    assert (state.step, state.loss_scale) == (5, (2**17, 4, 1))


def test_a_leaf_that_is_split_by_column(mesh):
    like = fz.shard({"up.weight": torch.empty(5, 3, device="meta")}, fz.P(None, "data"), mesh)
    for name in COMMITTED_RUNS:
        expected = json.loads((COMMITTED / name / "expected.json").read_text())["params"]
        assert_holds(fz.unshard(fz.load_deepspeed(COMMITTED / name, like)), {"up.weight": expected["up.weight"]})


@pytest.mark.long
def test_deepspeed_is_not_imported():
    program = f"import fzero, sys; fzero.load_deepspeed({str(COMMITTED / 'stage3_fp16')!r}); print(sorted(sys.modules))"
    assert "'deepspeed'" not in output_of(python("-c", program))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(COMMITTED / "stage1_fp32", tmp_path / "run")


MODEL_FILE = "global_step7/mp_rank_00_model_states.pt"
OPTIMIZER_FILE = "global_step7/zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.mark.parametrize("call", [os.mkdir, exec, torch.save], ids=lambda call: call.__name__)
def test_code_in_a_pickle_is_not_run(copy, tmp_path, call):
    trace = str(tmp_path / "trace")
    arguments = {os.mkdir: (trace,), exec: (f"open({trace!r}, 'w')",), torch.save: (1, trace)}[call]

    class Extra:
        def __reduce__(self):
            return call, arguments

    torch.save(torch.load(copy / MODEL_FILE, weights_only=False) | {"extra": Extra()}, copy / MODEL_FILE)
    try:
        assert fz.load_deepspeed(copy).step == 7
    except fz.CheckpointError as error:
        assert "without running code" in str(error)
    assert not os.path.exists(trace)
    torch.load(copy / MODEL_FILE, weights_only=False)
    assert os.path.exists(trace)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: (run / OPTIMIZER_FILE).unlink(), "lacks zero_pp_rank_1"),
        (lambda run: os.truncate(run / OPTIMIZER_FILE, 3000), "cut short"),
        (lambda run: os.truncate(run / MODEL_FILE, 0), "it is empty"),
        (lambda run: torch.save([1], run / MODEL_FILE), "does not hold what DeepSpeed's ZeRO writes"),
        (lambda run: (run / "latest").write_text("global_step8\r\n"), "names 'global_step8'.* tags: global_step7"),
        (lambda run: (run / "latest").unlink(), "tags: global_step7"),
        (lambda run: (run / "global_step7/mp_rank_01_model_states.pt").touch(), "tensor-parallel"),
        (lambda run: shutil.copy(run / OPTIMIZER_FILE, run / OPTIMIZER_FILE.replace("rank_1", "rank_2")), "more optim"),
        (
            lambda run: shutil.copy(COMMITTED / "stage3_fp16" / OPTIMIZER_FILE, run / OPTIMIZER_FILE),
            "not from the same save",
        ),
        (shutil.rmtree, "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(fz.CheckpointError, match=message):
        fz.load_deepspeed(copy)


def test_one_error_lists_what_does_not_match(copy, mesh):
    like = {"module.up.bias": torch.ones(5), "up.weight": torch.ones(3, 5)}
    with pytest.raises(fz.CheckpointError, match=r"(?s)which has up.bias.*\[3, 5\], but the checkpoint has float32\[5"):
        fz.load_deepspeed(copy, like)
    with pytest.raises(fz.CheckpointError, match=r"(?s)has no momentum_buffer.*has no place for exp_avg"):
        fz.load_deepspeed(copy, trainer_and_like(Run(1, optimizer="sgd"), mesh)[1])


def test_frozen_weights_that_were_not_saved_can_be_left_out(copy, mesh):
    model = torch.load(copy / MODEL_FILE, weights_only=False)
    model["module"] = {name: x for name, x in model["module"].items() if not name.startswith("frozen.")}
    torch.save(model, copy / MODEL_FILE)
    like = trainer_and_like(Run(1), mesh)[1]
    with pytest.raises(fz.CheckpointError, match=r"(?s)frozen.weight: not in the checkpoint\n.*Put None"):
        fz.load_deepspeed(copy, like)
    state = fz.load_deepspeed(copy, like.replace(params=like.params | {"frozen.weight": None, "frozen.bias": None}))
    expected = json.loads((copy / "expected.json").read_text())
    assert_holds(fz.unshard(state.opt_state.mu), expected["moments"]["exp_avg"])


FRESH_RUNS = {
    **{f"{stage} {kind}": Run(stage, kind) for stage in (1, 2, 3) for kind in (None, "bf16", "fp16")},
    **{f"{stage} sgd": Run(stage, optimizer="sgd") for stage in (1, 3)},
    **{f"{stage} unstepped": Run(stage, steps=0) for stage in (2, 3)},
    "bf16 with fp32 gradients": Run(1, "bf16", config={"data_types": {"grad_accum_dtype": "fp32"}}),
    "lion": Run(
        2,
        zero={"offload_optimizer": {"device": "cpu"}},
        config={"zero_force_ds_cpu_optimizer": False},
        optimizer="lion",
    ),
    "offloaded": Run(2, zero={"offload_optimizer": {"device": "cpu"}}, config={"zero_force_ds_cpu_optimizer": False}),
}


@pytest.mark.long
@pytest.mark.parametrize("ranks", [1, 3])
def test_fresh_checkpoints(tmp_path, ranks):
    runs.write(FRESH_RUNS, tmp_path, ranks)
    for name, run in FRESH_RUNS.items():
        print(name)
        check(tmp_path / name, run, shared_mesh(data=2))


@pytest.mark.long
def test_round_robin_gradients_change_only_the_order_in_the_files(tmp_path):
    """DeepSpeed's own accessors give wrong values for such a run, so the reference is the run without."""
    runs.write({"plain": Run(2), "shuffled": Run(2, zero={"round_robin_gradients": True})}, tmp_path, 2)
    shutil.copy(tmp_path / "plain/expected.json", tmp_path / "shuffled")
    check(tmp_path / "shuffled", Run(2), shared_mesh(data=3))
