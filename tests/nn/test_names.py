"""`params` has the names of `state_dict`, and what was stored under attribute paths still loads."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper

import fzero as fz
from tests.support.checks import assert_close, assert_equal
from tests.support.wrappers import Hidden, Wrapper, wrapped_layers

# Written by fzero 0.1 on 2 ranks, after one step of `trainer_of` on `wrapped_layers`. It must never be written again.
RELEASED = Path(__file__).parents[1] / "checkpoint/attribute_paths"


def copying(module):
    module.register_state_dict_post_hook(lambda _, state, *rest: state.update({k: x.clone() for k, x in state.items()}))
    return module


WRAPPERS = {
    "checkpoint": checkpoint_wrapper,
    "offload": offload_wrapper,
    "own hooks": Hidden,
    "no hooks": Wrapper,
    "a hook that copies": lambda module: copying(checkpoint_wrapper(module)),
    "DataParallel": nn.DataParallel,
    "compile": lambda module: torch.compile(module, backend="eager"),
    "nested": lambda module: Hidden(checkpoint_wrapper(Wrapper(checkpoint_wrapper(module)))),
}


def trainer_of(apply, mesh, **options):
    return fz.zero(lambda p, x: apply(p, x).pow(2).mean(), fz.optim.adamw(0.1), mesh, **options)


@pytest.mark.parametrize("at_root", [True, False])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_load_state_dict_takes_every_leaf(wrap, at_root):
    module = wrap(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    module = module if at_root else nn.Sequential(module, nn.Linear(3, 1))
    params, _ = fz.functional(module)
    module.load_state_dict({name: torch.full_like(leaf, 7) for name, leaf in params.items()})
    assert all((tensor == 7).all() for tensor in [*module.parameters(), *module.buffers()])


def test_a_wrapped_module_on_the_meta_device(mesh):
    with torch.device("meta"):
        meta = wrapped_layers()
    params, apply = fz.functional(meta, mesh)
    module, x = wrapped_layers(), torch.randn(4, 3).double()
    module.load_state_dict(fz.unshard(params))
    assert_close(fz.evaluate(apply)(params, x), module(x).detach())


def test_a_checkpoint_with_attribute_paths_resumes(mesh):
    params, apply = fz.functional(wrapped_layers())
    trainer, stored = trainer_of(apply, mesh), fz.load(RELEASED)
    assert {"0._checkpoint_wrapped_module.1.running_var", "1.inner.bias"} < stored["state"].params.keys()

    state = fz.load(RELEASED, like={"state": trainer.init(params)})["state"]
    assert state.params.keys() == params.keys()
    assert_equal(fz.unshard(state.opt_state.nu["1.bias"]), stored["state"].opt_state.nu["1.inner.bias"])
    state, _ = trainer.step(state, stored["x"])
    assert trainer.step(state, stored["x"])[1].loss == pytest.approx(stored["next_loss"], rel=1e-9)
    assert_close(
        apply(stored["state"].params, stored["x"]),
        apply(fz.load(RELEASED, {"state": {"params": params}})["state"]["params"], stored["x"]),
    )


def test_a_pattern_may_have_the_attribute_path(mesh):
    params, apply = fz.functional(wrapped_layers())
    trainer = trainer_of(apply, mesh, frozen=["0._checkpoint_wrapped_module.0.*", "1.bias"])
    grads = trainer.gradients(trainer.init(params), torch.ones(3, 3).double())[2]
    trained = {name for name, grad in grads.items() if grad is not None}
    assert trained == {"0.1.weight", "0.1.bias", "1.weight", "2.weight", "2.bias"}


def test_deepspeeds_masters_are_found_under_their_attribute_paths(tmp_path):
    """Its 16-bit copies have the names of `state_dict`, and must not be taken for them."""
    source = Path(__file__).parents[1] / "interop/deepspeed_checkpoints/stage2_bf16"
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "global_step7/mp_rank_00_model_states.pt"
    model = torch.load(file, weights_only=False)
    model["param_shapes"] = [
        {name.replace(".", "._checkpoint_wrapped_module.", 1): shape for name, shape in group.items()}
        for group in model["param_shapes"]
    ]
    torch.save(model, file)
    expected = fz.load_deepspeed(source).params
    assert any("_checkpoint_wrapped_module" in name for name in fz.load_deepspeed(tmp_path).params)
    assert_equal(fz.load_deepspeed(tmp_path, like=expected), expected)
