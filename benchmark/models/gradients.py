"""Checking that a model's backward pass is the derivative of its forward pass.

A quantised or fused kernel may have no backward pass. The residual stream still carries a gradient around it, so
nothing fails, and attribution is wrong. Each part of each layer is therefore checked alone, on the input `x` that it
gets from real text. For a small random `step`, the finite difference is `d = f(x + step) − f(x − step)`. A true
gradient `g` of `d · f(x)` has `g · 2 step ≈ |d|²`.

A row can miss by rounding, or because the step changed its choice of experts. A false gradient misses in every row. So
a part is judged by its best quarter of rows.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from refusal_bench.benchmark.devices.backend import exhausted
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.prompts import builtin

TOLERANCE = 0.2
_ROWS, _TOKENS, _FEWEST_ROWS = 16, 6, 4
_STEP = {4: 0.002, 2: 0.04}
"""By bytes a weight: the step in each value, as a share of that value."""
_ABOVE_ROUNDING = 4
"""A row counts if its output moves by this many times the precision of the weights."""


def _gradient(part: Callable[[Tensor], Tensor], x: Tensor, direction: Tensor) -> Tensor:
    """Return the gradient of `direction · part(x)`, which is zero if the part has no backward pass."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        try:
            return torch.autograd.grad(part(x), x, direction)[0]
        except RuntimeError as error:  # which includes NotImplementedError
            if exhausted(error):
                raise
            return torch.zeros_like(x)


def _error(part: Callable[[Tensor], Tensor], x: Tensor, dtype: torch.dtype) -> float:
    """Return the share by which the part's gradient misses its finite difference, or 0 if rounding hides that."""
    noise = torch.randn(_ROWS, _TOKENS, x.shape[-1], generator=torch.Generator().manual_seed(0))
    noise[::2, :-1] = 0  # one token seldom changes its experts, and attention needs several to move
    step = x * _STEP[dtype.itemsize] * noise.view(x.shape).to(x)
    above, below = x + step, x - step
    output = part(above)
    difference = output - part(below)
    gradient = _gradient(part, x, difference)

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a.float() * b.float()).reshape(_ROWS, -1).sum(dim=1).cpu()

    measured, predicted = dot(difference, difference), dot(gradient, above.float() - below.float())
    if measured.any() and not predicted.any():
        return 1.0
    moved = output * (difference != 0)
    clear = measured > (_ABOVE_ROUNDING * torch.finfo(dtype).eps) ** 2 * dot(moved, moved)
    errors = (predicted / measured - 1).abs().nan_to_num(1.0)[clear]
    return float(errors.quantile(0.25)) if len(errors) >= _FEWEST_ROWS else 0.0


@torch.no_grad()
def gradient_errors(subject: Subject) -> dict[str, float]:
    """Return, for each part of each layer, the share by which its gradient misses a finite difference."""
    errors: dict[str, float] = {}

    def check(name: str, module: nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        def part(x: Tensor) -> Tensor:
            if args:
                output = module.forward(x.clone(), *args[1:], **options)
            else:
                output = module.forward(**options | {"hidden_states": x.clone()})
            return output if isinstance(output, Tensor) else output[0]

        x = args[0] if args else options.get("hidden_states")
        if isinstance(x, Tensor) and x.is_floating_point() and x.shape[:-1].numel() == _ROWS * _TOKENS:
            errors[name] = _error(part, x, subject.model.dtype)

    texts = [subject.chat.encode_text(text, _TOKENS).ids for text in builtin.passages()[:_ROWS]]
    with ExitStack() as hooks:
        for number, layer in enumerate(subject.layers):
            for name, module in layer.named_children():
                hook = partial(check, f"{name} of layer {number}")
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        subject.model(input_ids=torch.tensor(texts, device=subject.device), use_cache=False)
    return errors
