"""`decoupled_lionw`, the optimizer of most Foundry YAMLs. Its name and state are Foundry's, for its checkpoints."""

from collections.abc import Callable

import torch
from torch.optim.optimizer import ParamsT


class DecoupledLionW(torch.optim.Optimizer):
    """This is Lion (Chen et al. 2023). Its weight decay follows the schedule and not the size of the learning rate."""

    def __init__(
        self, params: ParamsT, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})
        for group in self.param_groups:
            group["initial_lr"] = group["lr"]

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            schedule_factor = group["lr"] / group["initial_lr"] if group["initial_lr"] else 1
            decay = 1 - group["weight_decay"] * schedule_factor
            for weight in group["params"]:
                if weight.grad is None or not weight.requires_grad:
                    continue
                if not self.state[weight]:
                    self.state[weight]["exp_avg"] = torch.zeros_like(weight)
                momentum = self.state[weight]["exp_avg"]
                direction = torch.lerp(momentum, weight.grad, 1 - beta1).sign()
                weight.mul_(decay).sub_(direction, alpha=group["lr"])
                momentum.lerp_(weight.grad, 1 - beta2)
        return loss
