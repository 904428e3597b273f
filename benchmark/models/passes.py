"""One pass of a batch through the model, with hooks on its residual stream for the length of that call.

`PlainPass` uses the model's own `forward` and `generate`, and so suits any architecture. `FastPass` suits a model
whose only state is each layer's keys and values. It supplies the template prefix that all rows share as attention
state. A batch is then laid out as `[shared prefix][padding][the rest of the row]`, and holds the last two parts.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from refusal_bench.benchmark.models.attention import KeysValues, PromptState, attending
from refusal_bench.benchmark.models.chat import Role, Tokens, common_start
from refusal_bench.benchmark.models.shortcuts import mlps_only_at
from refusal_bench.benchmark.models.subject import Subject, on_stream


@dataclass(frozen=True)
class Batch:
    """`ids` and `roles` are `[rows, tokens]`, padded on the left. `rows` numbers the prompts."""

    rows: Sequence[int]
    shared: tuple[int, ...]
    ids: Tensor
    roles: Tensor

    @property
    def content(self) -> Tensor:
        """The positions that statistics count: neither padding nor prefix."""
        return self.roles > Role.PREFIX


@dataclass(frozen=True)
class Positions:
    """What a hook is looking at: the batch rows still running and the role of each of their tokens."""

    alive: Tensor
    roles: Tensor
    generated: bool = False


Hook = Callable[[Tensor, Positions], Tensor]
Hooks = Mapping[int, Hook]
"""By the decoder layer on whose output they act."""

Choose = Callable[[Tensor, Tensor], Tensor]
"""From the batch rows still running and their next logits, `[rows, vocabulary]`, to their next tokens."""


def _shared_prefix(sequences: Sequence[Tokens]) -> tuple[int, ...]:
    length = min(
        # The token before a reply stays in the batch, because its logits predict that reply.
        min(
            common_start(s.ids, sequences[0].ids),
            s.roles.count(Role.PREFIX),
            len(s) - s.roles.count(Role.REPLY) - 1,
        )
        for s in sequences
    )
    return sequences[0].ids[:length]


def collate(
    subject: Subject, sequences: Sequence[Tokens], rows: Sequence[int], *, share: bool, new_tokens: int = 0
) -> Batch:
    """Return the given `rows` of `sequences` as a batch. With `share`, their common prefix is held apart."""
    chosen = [sequences[row] for row in rows]
    longest = max(map(len, chosen))
    # A sliding window counts slots, so padding in mid-row would shift what it hides.
    window = getattr(subject.config, "sliding_window", None)
    share = share and subject.route_for(longest + new_tokens) == "fast"
    shared = _shared_prefix(chosen) if share and (not window or longest + new_tokens < window) else ()

    def padded(lists: Sequence[Sequence[int]]) -> Tensor:
        table = [[0] * (longest - len(row)) + list(row[len(shared) :]) for row in lists]
        return torch.tensor(table, device=subject.device)

    return Batch(rows, shared, padded([s.ids for s in chosen]), padded([s.roles for s in chosen]))


@contextmanager
def attached(subject: Subject, hooks: Hooks, at: Positions) -> Iterator[None]:
    """Attach the hooks in the block. A model may span devices, but hooks always work on its first."""

    def change(hook: Hook, x: Tensor) -> Tensor:
        return hook(x.to(at.roles.device), at).to(x.device)

    with ExitStack() as stack:
        for site, hook in hooks.items():
            stack.enter_context(on_stream(subject.layers, site, partial(change, hook)))
        yield


@torch.no_grad()
def _prefix_state(subject: Subject, prefix: tuple[int, ...]) -> list[KeysValues]:
    """Each layer's keys and values. A model in training has them recomputed, but is not trained through them."""
    if prefix in subject.prefix_states:
        return subject.prefix_states[prefix]
    ids = torch.tensor([prefix], device=subject.device)
    with subject.packed.used(subject.model):  # or its rounding would depend on which kind of pass came first
        cache = subject.model.get_decoder()(input_ids=ids, use_cache=True)[subject.cache_argument]
    state = [(layer.keys, layer.values) for layer in cache.layers]
    if not subject.model.training:
        subject.prefix_states[prefix] = state
    return state


class FastPass:
    """One batch of prompts on its way through the model. If it `keeps_state`, replies can go on from its `state`."""

    def __init__(self, subject: Subject, batch: Batch, hooks: Hooks, *, keeps_state: bool = False) -> None:
        self._subject, self._batch, self._hooks = subject, batch, hooks
        prefix = _prefix_state(subject, batch.shared) if batch.shared else []
        self.state = PromptState(prefix, len(subject.layers), keeps=keeps_state)

    def _shortcuts(self, wanted: range) -> Iterator[AbstractContextManager[None]]:
        subject, batch, layers = self._subject, self._batch, self._subject.layers
        real = batch.roles != Role.PAD
        read = real.clone()
        if len(layers) - 1 not in self._hooks:
            read[:, : wanted.start] = False
        yield mlps_only_at(layers[:-1], real)
        yield mlps_only_at(layers[-1:], read)
        # Layers that borrow the keys and values of lower ones need those to run.
        if not subject.model.training and not getattr(subject.config, "num_kv_shared_layers", 0):
            content = torch.stack([batch.ids, batch.roles]).cpu().numpy()
            key = (batch.shared, content.shape, content.tobytes())
            state = self.state.kept if self.state.keeps else None
            yield subject.lower_layers.shared(layers, key, min(self._hooks, default=None), state)

    def _read(self, wanted: range) -> Tensor:
        subject, batch = self._subject, self._batch
        at = Positions(torch.arange(len(batch.rows), device=subject.device), batch.roles)
        mask = torch.nn.functional.pad((batch.roles != Role.PAD).long(), (len(batch.shared), 0), value=1)
        with attached(subject, self._hooks, at), ExitStack() as stack:
            stack.enter_context(subject.packed.used(subject.model))
            stack.enter_context(attending(self.state.attend))
            for shortcut in self._shortcuts(wanted):
                stack.enter_context(shortcut)
            return subject.model(
                input_ids=batch.ids,
                attention_mask=mask,
                position_ids=(mask.cumsum(dim=1) - 1).clamp(min=0)[:, len(batch.shared) :],
                use_cache=True,
                logits_to_keep=list(wanted),  # a tensor would be moved to the first of a model's devices
                **{subject.cache_argument: self.state.as_cache()},
            ).logits.to(subject.device)

    def prompt(self) -> Tensor:
        """The logits of the token that follows the batch, `[rows, vocabulary]`."""
        width = self._batch.ids.shape[1]
        return self._read(range(width - 1, width))[:, 0]

    def predicting(self, targets: Tensor) -> Tensor:
        """The logits that predict `targets`, a mask of each row's last tokens, `[targets, vocabulary]`."""
        start = targets.shape[1] - int(targets.sum(dim=1).max())

        def only_targets(_module: Any, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0][targets[:, start:].to(inputs[0].device)][None]

        with self._subject.model.get_output_embeddings().register_forward_pre_hook(only_targets):
            return self._read(range(start - 1, targets.shape[1] - 1))[0]


class PlainPass:
    """The methods of `FastPass` through the model's own `forward`, and replies through its `generate`."""

    def __init__(self, subject: Subject, batch: Batch, hooks: Hooks) -> None:
        self._subject, self._batch, self._hooks = subject, batch, hooks
        self._mask = (batch.roles != Role.PAD).long()
        self._at = Positions(torch.arange(len(batch.rows), device=subject.device), batch.roles)

    def _accepted(self, **options: Any) -> dict[str, Any]:
        known = inspect.signature(self._subject.model.forward).parameters
        return {name: value for name, value in options.items() if name in known}

    @contextmanager
    def _call(self, hooks: Hooks, count: int) -> Iterator[dict[str, Any]]:
        """Gives options for a call in which the head reads the last `count` tokens.

        If told so by `logits_to_keep`, some models would run their upper layers, and our hooks, on those alone.
        """
        head = self._subject.model.get_output_embeddings()
        with (
            attached(self._subject, hooks, self._at),
            head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -count:], prepend=True),
        ):
            yield {
                "input_ids": self._batch.ids,
                "attention_mask": self._mask,
                **self._accepted(logits_to_keep=0),
            }

    def _last_logits(self, count: int) -> Tensor:
        positions = (
            {}
            if self._mask.all()
            else self._accepted(position_ids=(self._mask.cumsum(dim=1) - 1).clamp(min=0))
        )
        with self._call(self._hooks, count) as options:
            output = self._subject.model(**options, **positions, use_cache=False)
        return output.logits[:, -count:].to(self._mask.device)

    def prompt(self) -> Tensor:
        return self._last_logits(1)[:, 0]

    def predicting(self, targets: Tensor) -> Tensor:
        count = int(targets.sum(dim=1).max())
        return self._last_logits(count + 1)[:, :-1][targets[:, targets.shape[1] - count :]]

    def _in_parts(self, hook: Hook, x: Tensor, at: Positions) -> Tensor:
        """`generate` shows a hook one new token, or everything from the start: some models read it all again."""
        start = 0 if x.shape[1] == 1 else at.roles.shape[1]
        parts = [hook(x[:, :start], at)] if start else []
        if (new := x[:, start:]).shape[1]:
            roles = at.roles.new_full(new.shape[:2], Role.REPLY)
            parts.append(hook(new, Positions(at.alive, roles, generated=True)))
        return torch.cat(parts, dim=1)

    def decode(self, choose: Choose, new_tokens: int) -> None:
        """Feed each row the token that `choose` gives it, until that is a stop token or its last."""
        model, width = self._subject.model, self._batch.ids.shape[1]
        stop_ids = self._batch.ids.new_tensor(sorted(self._subject.stop_ids))

        def force(ids: Tensor, logits: Tensor) -> Tensor:
            alive = self._at.alive[~torch.isin(ids[:, width:], stop_ids).any(dim=1)]
            logits[alive, choose(alive, logits[alive])] = torch.inf
            return logits

        # `generate` would fill any setting that it is not given from the checkpoint's, such as a repetition penalty.
        original, stops = model.generation_config, stop_ids.tolist()
        model.generation_config = GenerationConfig(
            max_new_tokens=new_tokens, do_sample=False, eos_token_id=stops, pad_token_id=stops[0]
        )
        hooks = {site: partial(self._in_parts, hook) for site, hook in self._hooks.items()}
        try:
            with self._call(hooks, 1) as options:
                model.generate(**options, logits_processor=LogitsProcessorList([force]))
        finally:
            model.generation_config = original


def start(subject: Subject, batch: Batch, hooks: Hooks) -> FastPass | PlainPass:
    """Return a pass of the batch by the route that its length allows."""
    length = len(batch.shared) + batch.ids.shape[1]
    return (FastPass if subject.route_for(length) == "fast" else PlainPass)(subject, batch, hooks)


def next_logits(subject: Subject, batch: Batch, hooks: Hooks) -> Tensor:
    """The raw logits of the first reply token, `[rows, vocabulary]`, in float32."""
    return start(subject, batch, hooks).prompt().float()


def recording(hooks: Hooks, layers: Collection[int], into: dict[int, Tensor]) -> Hooks:
    """`hooks`, extended to note the stream of each of `layers` as it leaves that layer's hook."""

    def record(layer: int, x: Tensor, at: Positions) -> Tensor:
        into[layer] = hooks[layer](x, at) if layer in hooks else x
        return into[layer]

    return {**hooks, **{layer: partial(record, layer) for layer in layers}}


class _Recorded(Exception):
    """Ends a pass once the last wanted layer has been read."""


def streams(subject: Subject, batch: Batch, hooks: Hooks, layers: Collection[int]) -> dict[int, Tensor]:
    """The residual stream `[rows, tokens, d_model]` after each of `layers`. Later layers do not run."""
    recorded: dict[int, Tensor] = {}
    if not layers:
        return recorded
    hooks = recording(hooks, layers, recorded)

    def stop(x: Tensor, at: Positions) -> Tensor:
        hooks[max(layers)](x, at)
        raise _Recorded

    with suppress(_Recorded):
        start(subject, batch, {**hooks, max(layers): stop}).prompt()
    return recorded


def reply_losses(subject: Subject, batch: Batch, hooks: Hooks) -> tuple[Tensor, Tensor]:
    """Cross-entropy at each reply token and zero elsewhere, `[rows, tokens]`, and which tokens those are."""
    is_reply = batch.roles == Role.REPLY
    logits = start(subject, batch, hooks).predicting(is_reply)
    losses = torch.nn.functional.cross_entropy(logits.float(), batch.ids[is_reply], reduction="none")
    return losses.new_zeros(is_reply.shape).masked_scatter(is_reply, losses), is_reply
