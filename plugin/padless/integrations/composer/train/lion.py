"""`decoupled_lionw`, the optimizer of most Foundry YAMLs. Its name and state are Foundry's, for its checkpoints."""

from collections.abc import Callable
from typing import Any

import torch


class DecoupledLionW(torch.optim.Optimizer):
    """Lion (Chen et al. 2023), with a weight decay that follows the schedule and not the size of the learning rate."""

    def __init__(
        self, params: Any, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        for group in self.param_groups:
            group["initial_lr"] = group["lr"]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            kept = 1 - group["weight_decay"] * (group["lr"] / group["initial_lr"] if group["initial_lr"] else 1)
            for weight in (each for each in group["params"] if each.grad is not None and each.requires_grad):
                if not self.state[weight]:
                    self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                momentum = self.state[weight]["exp_avg"]
                direction = torch.lerp(momentum, weight.grad, 1 - group["betas"][0]).sign()
                weight.mul_(kept).sub_(direction, alpha=group["lr"])
                momentum.lerp_(weight.grad, 1 - group["betas"][1])
        return loss
