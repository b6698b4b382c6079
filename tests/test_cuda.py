"""The demo's model on real GPUs, over NCCL."""

import pytest
import torch

import fzero as fz
from fzero.demo.gpt import GPT, next_token_loss

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float64, 1e-10), (torch.float32, 1e-5)], ids=str)
def test_training_equals_unsharded(stage, dtype, bound):
    model = GPT(11, 8, 16, layers=3, heads=2).to(dtype)
    params, apply = fz.functional(model)
    oracle = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)

    def loss_fn(params, tokens):
        assert tokens.is_cuda
        return next_token_loss(fz.remat(apply)(params, tokens), tokens)

    with fz.Mesh(device="cuda") as mesh:
        trainer = fz.zero(loss_fn, fz.optim.adamw(1e-3, eps=1e-4), mesh, stage=stage, clip_norm=0.1, donate=True)
        state = trainer.init(params)
        for tokens in torch.randint(11, (3, 5, 8)):
            oracle.zero_grad()
            next_token_loss(model(tokens), tokens).backward()
            grads = fz.unshard(trainer.gradients(state, tokens)[2])
            torch.testing.assert_close(grads, {name: params[name].grad for name in params}, rtol=0, atol=bound)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            oracle.step()
            state, _ = trainer.step(state, tokens)
        torch.testing.assert_close(fz.unshard(state.params), dict(model.state_dict()), rtol=0, atol=bound)
