"""Finding the quickest route through a model that gives the model's own numbers.

Each route in turn answers a few prompts of unlike length under an edit. Its logits at every step, and those of one pass
over prompt and reply, are set against the model's own `forward` on each row alone, with no padding and no cache. So
are those of a pass that takes its lower layers from an earlier one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from refusal_bench.benchmark.devices.backend import exhausted
from refusal_bench.benchmark.errors import InputError, RunError, first_line
from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.checkpoint import no_stream
from refusal_bench.benchmark.models.decoding import RollingBatch, slots_needed
from refusal_bench.benchmark.models.passes import Batch, Hooks, PlainPass, Positions, collate, start, streams
from refusal_bench.benchmark.models.subject import Route, Subject
from refusal_bench.benchmark.prompts import builtin

_STEPS = 4
_WORDS = ((1, 3), (5, 30))
"""Of the prompts in two batches, since a sliding window keeps a long one from sharing its prefix."""
_TOLERANCE = {4: 1e-3, 2: 0.1}
"""By bytes a weight: the error in a row's logits, over their spread. Three real models gave up to 0.025 in bfloat16."""
_MOST_ROUNDING = 0.3
"""In 16 bits, a model whose own `generate` and `forward` differ by up to this sets its own tolerance."""


def _probes(subject: Subject, lengths: Sequence[int]) -> list[Tokens]:
    words = builtin.passages()[0].split()
    return [subject.chat.encode(" ".join(words[:count])) for count in lengths]


def _edit(subject: Subject) -> Hooks:
    def nudge(x: Tensor, at: Positions) -> Tensor:
        return torch.where((at.roles > Role.PREFIX)[..., None], x + 0.1 * x.roll(1, dims=-1), x)

    return {len(subject.layers) // 2: nudge}


def _batches(subject: Subject, rows: Sequence[Tokens], new_tokens: int = 0) -> list[Batch]:
    numbers = range(len(rows))
    unpadded = subject.route_for(max(map(len, rows)) + new_tokens) == "unpadded"
    parts = [[row] for row in numbers] if unpadded else [list(numbers)]
    return [collate(subject, rows, part, share=True, new_tokens=new_tokens) for part in parts]


def _in_one_pass(subject: Subject, rows: Sequence[Tokens], hooks: Hooks) -> Sequence[Tensor]:
    """The logits that predict each row's reply."""
    logits = [
        start(subject, batch, hooks).predicting(batch.roles == Role.REPLY)
        for batch in _batches(subject, rows)
    ]
    return torch.cat(logits).split([row.roles.count(Role.REPLY) for row in rows])


def _answers(subject: Subject, prompts: Sequence[Tokens]) -> tuple[list[Tokens], list[Tensor]]:
    """Each prompt with its reply, and the logits of each step."""
    steps: list[list[Tensor]] = [[] for _ in prompts]

    def choose(batch: Batch, alive: Tensor, logits: Tensor) -> Tensor:
        for row, row_logits in zip(alive.tolist(), logits, strict=True):
            steps[batch.rows[row]].append(row_logits.clone())
        return logits.argmax(dim=-1)

    for batch in _batches(subject, prompts, _STEPS):
        width = len(batch.shared) + batch.ids.shape[1]
        if subject.route_for(width + _STEPS) == "fast":
            rolling = RollingBatch(subject, len(prompts), slots_needed(len(prompts), width, _STEPS))
            rolling.admit(batch, _edit(subject), partial(choose, batch), _STEPS)
            rolling.finish()
        else:
            PlainPass(subject, batch, _edit(subject)).decode(partial(choose, batch), _STEPS)
    logits = list(map(torch.stack, steps))
    return [
        Tokens((*p.ids, *row_logits.argmax(dim=-1).tolist()), (*p.roles, *[Role.REPLY] * len(row_logits)))
        for p, row_logits in zip(prompts, logits, strict=True)
    ], logits


@torch.no_grad()
def _disagreement(subject: Subject, lengths: Sequence[int]) -> float:
    """The largest error of the subject's route in any row, as a share of the spread of its logits."""
    rows, stepwise = _answers(subject, _probes(subject, lengths))
    expected = _in_one_pass(replace(subject, route="unpadded"), rows, _edit(subject))
    pairs = [
        *zip(stepwise, expected, strict=True),
        *zip(_in_one_pass(subject, rows, _edit(subject)), expected, strict=True),
    ]
    if subject.route == "fast":
        subject.lower_layers.clear()
        late: Hooks = {max(0, len(subject.layers) - 2): lambda x, _: x}
        whole, last_layer_alone = (_in_one_pass(subject, rows, late) for _ in range(2))
        pairs += zip(last_layer_alone, whole, strict=True)
    errors = []
    for logits, exact in pairs:
        usable = (exact > torch.finfo(exact.dtype).min).all(dim=0)  # some models bar their image tokens
        if not (exact := exact[:, usable].float()).numel() or not exact.isfinite().all():
            raise RunError("The model's output is not finite. Set model.dtype=float32.")
        error = (logits[:, usable].float() - exact).std(dim=-1) / exact.std(dim=-1).clamp(min=1e-9)
        errors.append(error.mean())
    return float(torch.stack(errors).max())


@torch.no_grad()
def _check_stream(subject: Subject) -> None:
    batch, count = collate(subject, _probes(subject, [2]), [0], share=False), len(subject.layers)
    shapes = [x.shape for x in streams(subject, batch, {}, range(count)).values()]
    if shapes != [(*batch.ids.shape, subject.config.hidden_size)] * count:
        raise no_stream(subject.config.model_type)


def choose_route(subject: Subject, *, fast: bool) -> tuple[Route, str]:
    """The first route that agrees, and what was wrong with the first one tried, if it did not."""
    routes: list[Route] = ["fast", "padded", "unpadded"] if fast else ["padded", "unpadded"]
    faults, errors, size = [], {}, subject.model.dtype.itemsize
    for route in routes:
        try:
            _check_stream(replace(subject, route="unpadded"))
            tried = replace(subject, route=route, prefix_states={})
            error = float(torch.tensor([_disagreement(tried, lengths) for lengths in _WORDS]).max())
        except (InputError, RunError):
            raise
        except Exception as failure:  # an architecture can fail on our attention state in any way
            if exhausted(failure):
                raise
            faults.append(f"fails with {type(failure).__name__}: {first_line(failure)}")
            continue
        finally:
            subject.lower_layers.clear()
        if error <= _TOLERANCE[size]:
            return route, faults[0] if faults else ""
        errors[route] = error
        faults.append(f"gives logits that are {error:.1%} off those of the model's own forward pass")
    if size < 4 and (rounding := errors.get("unpadded", 1.0)) <= _MOST_ROUNDING:
        route = next(route for route, error in errors.items() if error <= 1.5 * rounding)
        return route, "" if route == routes[0] else faults[0]
    advice = "Set model.dtype=float32" if size < 4 else "Try another version of transformers"
    raise InputError(
        f"The {subject.config.model_type} model cannot be studied: even with no padding, its own code "
        f"{faults[-1]}. {advice}."
    )
