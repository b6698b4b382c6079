"""Checks how far a step moved the weights. This file must not import fzero.

A bound on the weights themselves says little in 16 bits, where it is larger than the steps.
"""

import torch


class UpdateCheck:
    """Repeats each step in float64, from the same weights and gradients, and compares the change of the weights.

    The caller compares the gradients with a reference. Taking them as given keeps their rounding out of this
    comparison, since Adam would turn it into a full step wherever a gradient is nearly zero.
    """

    def __init__(self, weights, make_optimizer, clip_norm, bound):
        self.weights = [weight.detach().to(torch.float64, copy=True) for weight in weights]
        self.optimizer = make_optimizer(self.weights or [torch.zeros(1)])
        self.clip_norm, self.bound = clip_norm, bound
        self.largest_change = [0.0] * len(self.weights)  # of any step so far, since momentum carries its rounding

    def step(self, grads, new_weights):
        old_weights = [weight.clone() for weight in self.weights]
        for weight, grad in zip(self.weights, grads, strict=True):
            weight.grad = grad.to(torch.float64, copy=True)
        if self.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.weights, self.clip_norm)
        self.optimizer.step()

        for index, (old, new, exact) in enumerate(zip(old_weights, new_weights, self.weights, strict=True)):
            if not old.numel():
                continue
            change, expected = new.double() - old, exact - old
            self.largest_change[index] = max(self.largest_change[index], expected.abs().max().item())
            # A weight may be rounded twice, after its decay and after its update, by half of eps each time.
            limits = torch.finfo(new.dtype)
            rounding = limits.eps * torch.maximum(old.abs(), exact.abs()).clamp(min=limits.smallest_normal)
            allowed = self.bound * self.largest_change[index] + rounding
            assert ((change - expected).abs() <= allowed).all(), f"a weight moved by {change}, and not by {expected}"
            exact.copy_(new)
