"""Optimizers that torch.optim lacks, written from their papers. This file must not import fzero."""

import torch


class Reference(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, options)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    state = self.state[p]
                    state["t"] = state.get("t", 0) + 1
                    p.sub_(group["lr"] * self.direction(p, p.grad, state, group))


class Lamb(Reference):
    def direction(self, p, g, state, group):
        b1, b2 = group.get("betas", (0.9, 0.999))
        m = state["m"] = b1 * state.get("m", 0) + (1 - b1) * g
        v = state["v"] = b2 * state.get("v", 0) + (1 - b2) * g**2
        r = (
            m / (1 - b1 ** state["t"]) / ((v / (1 - b2 ** state["t"])).sqrt() + group["eps"])
            + group["weight_decay"] * p
        )
        return r * (p.norm() / r.norm() if p.norm() > 0 and r.norm() > 0 else 1)


class Lion(Reference):
    def direction(self, p, g, state, group):
        b1, b2 = group.get("betas", (0.9, 0.99))
        m = state.get("m", 0)
        state["m"] = b2 * m + (1 - b2) * g
        return torch.sign(b1 * m + (1 - b1) * g) + group["weight_decay"] * p


class Momentum(Reference):
    def direction(self, p, g, state, group):
        state["m"] = 0.9 * state.get("m", 0) + g
        return state["m"] / state["t"]


class ClippedByLeaf(Momentum):
    def direction(self, p, g, state, group):
        return super().direction(p, g / (1 + g.norm()), state, group)


class ClippedByTree(Momentum):
    """Couples the leaves through a Python number, which no state shows."""

    def direction(self, p, g, state, group):
        squares = sum(each.grad.double().square().sum().item() for each in group["params"])
        return super().direction(p, g / (1 + squares**0.5), state, group)
