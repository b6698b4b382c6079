import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fzero.kernels import adamw
from tests.kernels.harness import STEP, floats, lengths, offsets
from tests.support.checks import assert_close

steps = st.builds(
    adamw.Step,
    number=st.sampled_from([1, 2, 1000]),
    lr=st.sampled_from([0.1, 0.0]),
    beta1=st.sampled_from([0.9, 0.0]),
    beta2=st.sampled_from([0.999, 0.5]),
    eps=st.sampled_from([1e-8, 0.1]),
    weight_decay=st.sampled_from([0.3, 0.0]),
    decoupled=st.booleans(),
    grad_scale=st.sampled_from([0.37, 1.0, 2.0**-16]),
)
# The length, the dtype, whether the gradient is wider, and where each of the four tensors starts in its buffer.
starts = st.just((0, 0, 0, 0)) | st.tuples(offsets, offsets, offsets, offsets)
leaves = st.lists(st.tuples(lengths, floats, st.booleans(), starts), max_size=4)


@given(steps)
def test_the_reference_is_torchs_adam(step):
    param, grad, mu, nu = torch.randn(5), torch.randn(5), torch.randn(5), torch.rand(5)
    leaf = param.clone()
    leaf.grad = grad * step.grad_scale
    kind = torch.optim.AdamW if step.decoupled else torch.optim.Adam
    oracle = kind([leaf], step.lr, (step.beta1, step.beta2), step.eps, step.weight_decay, foreach=False)
    state = oracle.state[leaf] = {"step": torch.tensor(step.number - 1.0), "exp_avg": mu + 0, "exp_avg_sq": nu + 0}
    oracle.step()
    adamw.reference(param, grad, mu, nu, step)
    assert_close((param, mu, nu), (leaf, state["exp_avg"], state["exp_avg_sq"]))


@given(leaves, steps)
def test_the_update_is_the_reference(device, leaves, step):
    """To a few roundings; and nothing outside the tensors is written."""
    columns, checks = ([], [], [], []), []
    for length, dtype, wider, starts in leaves:
        grad_dtype = torch.promote_types(dtype, torch.float32) if wider else dtype
        buffers = [torch.randn(length + 16, dtype=kind, device=device) for kind in (dtype, grad_dtype, dtype, dtype)]
        buffers[3].abs_().add_(0.1)
        expected = [buffer.clone() for buffer in buffers]
        adamw.reference(*(x[start : start + length] for x, start in zip(expected, starts, strict=True)), step)
        for column, buffer, start in zip(columns, buffers, starts, strict=True):
            column.append(buffer[start : start + length])
        checks += [(buffers[i], expected[i], 4 * torch.finfo(dtype).eps) for i in (0, 2, 3)]
    adamw.update(*columns, step)
    for actual, expected, bound in checks:
        torch.testing.assert_close(actual, expected, rtol=bound, atol=bound)


def test_leaves_of_one_dtype_share_a_launch(device):
    shapes = [(0,), (3, 5), (), (0, 2), (0,), (9000,), (2, 1024), (0,)]
    columns = [[torch.rand(shape, device=device) for shape in shapes] for _ in range(4)]
    expected = [[x.clone() for x in column] for column in columns]
    for tensors in zip(*expected, strict=True):
        adamw.reference(*tensors, STEP)
    adamw.update(*columns, STEP)
    del columns[1], expected[1]
    assert_close(columns, expected)


def test_tensors_that_do_not_match_are_refused(triton_device):
    param, grad, mu, nu = torch.ones(4, 2, 3, device=triton_device)
    with pytest.raises(ValueError, match="size"):
        adamw.update([param], [grad], [mu[:1]], [nu], STEP)
    with pytest.raises(ValueError, match="contiguous"):
        adamw.update([param.T], [grad.T], [mu.T], [nu.T], STEP)
