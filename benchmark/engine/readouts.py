"""What can be read off the edited model: first-token odds, losses, streams and activations."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from refusal_bench.benchmark.engine.edits import Edit
from refusal_bench.benchmark.engine.intervention import Intervention
from refusal_bench.benchmark.engine.sampling import finite
from refusal_bench.benchmark.features import Features
from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.passes import (
    Batch,
    Hook,
    Hooks,
    Positions,
    next_logits,
    reply_losses,
    start,
    streams,
)
from refusal_bench.benchmark.models.subject import Subject, on_stream
from refusal_bench.benchmark.saes.dictionary import Sources

_EVERY_LOGIT = 32
"""The cost of a row that has logits at every token of its reply."""


def first_logits(
    subject: Subject,
    saes: Sources,
    prompts: Sequence[Tokens],
    edits: Sequence[Edit],
    keep: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> Tensor:
    """The raw logits of each reply's first token, `[prompts, vocabulary]`.

    To hold less, `keep` turns a batch's logits into what is wanted of each row.
    """

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[Tensor]:
        return list(keep(finite(next_logits(subject, batch, hooks)).cpu()))

    return torch.stack(Intervention(subject, saes, edits, read, cost=4).run(prompts))


def _unedited(subject: Subject) -> Hooks:
    """With a first hook on the last layer, the whole unedited pass is shared between conditions."""
    return {len(subject.layers) - 1: lambda x, _: x}


def reply_kl(
    subject: Subject, saes: Sources, sequences: Sequence[Tokens], edits: Sequence[Edit]
) -> list[tuple[float, float]]:
    """KL(base ‖ edited) at the first token of each sequence's reply, and its mean over all of them."""

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[tuple[float, float]]:
        is_reply = batch.roles == Role.REPLY
        edited, base = (
            start(subject, batch, condition).predicting(is_reply).split(is_reply.sum(dim=1).tolist())
            for condition in (hooks, _unedited(subject))
        )
        by_row = [finite(kl_divergence(a.float(), b.float())) for a, b in zip(base, edited, strict=True)]
        return [(float(kl[0]), float(kl.mean())) for kl in by_row]

    return Intervention(subject, saes, edits, read, cost=_EVERY_LOGIT).run(sequences)


def log_odds(logits: Tensor, tokens: Sequence[int]) -> Tensor:
    """The logit of the total probability of `tokens`."""
    others = logits.index_fill(-1, torch.tensor(list(tokens)), -torch.inf)
    return logits[..., list(tokens)].logsumexp(dim=-1) - others.logsumexp(dim=-1)


def kl_divergence(base_logits: Tensor, edited_logits: Tensor) -> Tensor:
    """KL(base ‖ edited), in nats."""
    base, edited = base_logits.log_softmax(dim=-1), edited_logits.log_softmax(dim=-1)
    return (base.exp() * (base - edited)).sum(dim=-1).clamp(min=0)


def losses(
    subject: Subject, saes: Sources, sequences: Sequence[Tokens], edits: Sequence[Edit]
) -> list[tuple[float, int]]:
    """Each sequence's cross-entropy summed over its reply tokens, and their number."""

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[tuple[float, int]]:
        loss, is_reply = reply_losses(subject, batch, hooks)
        return list(zip(finite(loss).sum(dim=1).tolist(), is_reply.sum(dim=1).tolist(), strict=True))

    return Intervention(subject, saes, edits, read, cost=_EVERY_LOGIT).run(sequences)


def last_token_streams(subject: Subject, prompts: Sequence[Tokens], *, of_user: bool = False) -> np.ndarray:
    """`x_l` at the last prompt token, or at the user's last, `[prompts, layers, d_model]`."""

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[np.ndarray]:
        recorded = streams(subject, batch, hooks, range(len(subject.layers)))
        skipped = (batch.roles > Role.USER).sum(dim=1) if of_user else 0
        last = range(len(batch.rows)), -1 - skipped
        return list(torch.stack([x[last] for x in recorded.values()], dim=1).float().cpu().numpy())

    return np.stack(Intervention(subject, {}, (), read, cost=4).run(prompts))


def user_means(subject: Subject, prompts: Sequence[Tokens]) -> np.ndarray:
    """The mean of `x_l` over the user's tokens, `[prompts, layers, d_model]`."""

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[np.ndarray]:
        weights = torch.nn.functional.normalize((batch.roles == Role.USER).float(), p=1)[:, None]
        recorded = streams(subject, batch, hooks, range(len(subject.layers)))
        return list(torch.cat([weights @ x.float() for x in recorded.values()], dim=1).cpu().numpy())

    return np.stack(Intervention(subject, {}, (), read, cost=4).run(prompts))


def projections(
    subject: Subject, prompts: Sequence[Tokens], edits: Sequence[Edit], layer: int, vector: np.ndarray
) -> np.ndarray:
    """`x_l · vector` at the last prompt token."""

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[float]:
        x = streams(subject, batch, hooks, [layer])[layer][:, -1].float()
        return (x @ x.new_tensor(vector)).tolist()

    return np.array(Intervention(subject, {}, edits, read, cost=4).run(prompts))


def edit_norms(
    subject: Subject, saes: Sources, prompts: Sequence[Tokens], edits: Sequence[Edit]
) -> np.ndarray:
    """The norm of all that the edits add to each prompt's stream, over its tokens and the layers."""

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[float]:
        squares = torch.zeros(len(batch.rows), device=subject.device)

        def measured(hook: Hook, x: Tensor, at: Positions) -> Tensor:
            edited = hook(x, at)
            squares.add_((edited.float() - x.float()).square().sum(dim=(1, 2)))
            return edited

        streams(subject, batch, {site: partial(measured, hook) for site, hook in hooks.items()}, hooks)
        return squares.sqrt().tolist()

    return np.array(Intervention(subject, saes, edits, read, cost=4).run(prompts))


def token_streams(subject: Subject, sequences: Sequence[Tokens], layers: Sequence[int]) -> list[Tensor]:
    """For each sequence, `x_l` at every token after the prefix, `[tokens, layers, d_model]`."""

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[Tensor]:
        recorded = streams(subject, batch, hooks, layers)
        return [
            torch.stack([recorded[layer][row, content] for layer in layers], dim=1).cpu()
            for row, content in enumerate(batch.content)
        ]

    return Intervention(subject, {}, (), read, cost=4).run(sequences)


def activations(
    subject: Subject, saes: Sources, prompts: Sequence[Tokens], edits: Sequence[Edit], features: Features
) -> list[np.ndarray]:
    """For each prompt, `[tokens after the prefix, features]`, read after any edit at the feature's own layer."""
    columns = {
        layer: [i for i, f in enumerate(features) if f.layer == layer]
        for layer in {f.layer for f in features}
    }
    selections = {
        layer: saes[layer].select([features[i].index for i in places]) for layer, places in columns.items()
    }
    sites = {layer + selection.offset: layer for layer, selection in selections.items()}

    def read(subject: Subject, batch: Batch, hooks: Hooks) -> list[np.ndarray]:
        values = torch.zeros(*batch.ids.shape, len(features), device=subject.device)
        for site, x in streams(subject, batch, hooks, sites).items():
            values[..., columns[sites[site]]] = selections[sites[site]].encode(x)
        return [a[content].cpu().numpy() for a, content in zip(values, batch.content, strict=True)]

    return Intervention(subject, saes, edits, read, cost=4).run(prompts)


def promoted_tokens(subject: Subject, decoders: np.ndarray, count: int) -> list[list[int]]:
    """For each decoder row, the tokens whose logits it raises most through the final norm and the unembedding.

    The row takes the place of the last layer's output, so the model applies its own final norm. Logits are read before
    any soft cap, which would tie the largest. Taking away those of a zero stream removes any bias.
    """
    rows = torch.from_numpy(np.vstack([np.zeros_like(decoders[0]), decoders]))[:, None]
    ids = torch.full((len(rows), 1), min(subject.stop_ids), device=subject.device)
    read: list[Tensor] = []
    with (
        on_stream(subject.layers, len(subject.layers) - 1, rows.to),
        subject.model.get_output_embeddings().register_forward_hook(lambda *call: read.append(call[-1])),
    ):
        subject.model(input_ids=ids, use_cache=False)
    logits = read[0][:, 0, : len(subject.chat.tokenizer)].float()
    return (logits[1:] - logits[0]).topk(min(count, logits.shape[1])).indices.tolist()
