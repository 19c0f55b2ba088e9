"""An optimizer for a model in which some gradients are sparse."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class MixedAdamW(torch.optim.AdamW):
    """AdamW. A table with a sparse gradient has only the rows that were used moved, and no weight decay.

    A group with `by_row` is treated so even if its gradients are dense, as they must be across GPUs.
    torch cannot clip sparse gradients, so `max_norm` does that here, for the dense ones.
    """

    def __init__(
        self, params: Iterable[Any], lr: float = 1e-3, *, max_norm: float | None = None, **options: Any
    ) -> None:
        super().__init__(params, lr, **options)
        self._max_norm = max_norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        graded = [(group, p, p.grad) for group in self.param_groups for p in group["params"] if p.grad is not None]
        sparse = [
            (group, table, gradient) for group, table, gradient in graded if gradient.is_sparse or group.get("by_row")
        ]
        try:
            for group, table, gradient in sparse:
                self._move_rows(group, table, gradient.coalesce() if gradient.is_sparse else gradient.to_sparse(1))
                table.grad = None
            if self._max_norm is not None:
                torch.nn.utils.clip_grad_norm_([p for _, p, _ in graded], self._max_norm)
            super().step()
        finally:
            for _, table, gradient in sparse:
                table.grad = gradient
        return loss

    @torch.no_grad()
    def _move_rows(self, group: dict[str, Any], table: Tensor, gradient: Tensor) -> None:
        if not (state := self.state[table]):
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(table), exp_avg_sq=torch.zeros_like(table))
        state["step"] += 1
        (rows,), values, (first, second), step = (
            gradient.indices(),
            gradient.values(),
            group["betas"],
            int(state["step"]),
        )
        mean = state["exp_avg"].index_select(0, rows).lerp_(values, 1 - first)
        square = state["exp_avg_sq"].index_select(0, rows).lerp_(values.square(), 1 - second)
        state["exp_avg"].index_copy_(0, rows, mean)
        state["exp_avg_sq"].index_copy_(0, rows, square)
        move = mean.div_(square.div_(1 - second**step).sqrt_().add_(group["eps"]))
        table.index_add_(0, rows, move, alpha=-group["lr"] / (1 - first**step))
