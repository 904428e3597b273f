"""Everything that an experiment can ask of the model and its SAEs, through the stage cache.

Weights are loaded only when an answer is not cached. An answer depends on the SAEs only if it uses them.
Tables have one row per prompt, in the order given, unless they say otherwise.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch

from refusal_bench.benchmark.discovery import attribution
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import (
    Ablate,
    AblateError,
    Edit,
    Level,
    Replace,
    Scale,
    feature_edits,
    for_prompt,
)
from refusal_bench.benchmark.engine.generation import LOOKS, Arm
from refusal_bench.benchmark.engine.sae_passes import summaries
from refusal_bench.benchmark.engine.sampling import Sampling
from refusal_bench.benchmark.features import Feature, Features
from refusal_bench.benchmark.judges import verdicts
from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.subject import EMBEDDING
from refusal_bench.benchmark.prompts.reasoning import is_unfinished
from refusal_bench.benchmark.saes import statistics
from refusal_bench.benchmark.saes.dictionary import Sources
from refusal_bench.benchmark.saes.loading import common_offset
from refusal_bench.experiments.cache import digest
from refusal_bench.experiments.core.opened_model import OpenedModel
from refusal_bench.experiments.core.replies import Order, Reply, ReplyStore, with_reasoning
from refusal_bench.experiments.row_cache import RowCache

T = TypeVar("T")


def _edited_features(edits: Sequence[Edit]) -> set[Feature]:
    return {f for edit in feature_edits(edits) for features in edit.sets for f in features}


def _replaced_layers(edits: Sequence[Edit]) -> set[int]:
    return {edit.layer for edit in edits if isinstance(edit, Replace | AblateError)}


def _sae_layers(edits: Sequence[Edit]) -> set[int]:
    return _replaced_layers(edits) | {f.layer for f in _edited_features(edits)}


class CachedModel(OpenedModel):
    @cached_property
    def sae_offset(self) -> int:
        """Add it to an SAE's layer to get the layer whose output it reads: -1 for resid_pre, 0 for resid_post."""
        return common_offset(stored.path for stored in self.sae_folders.values())

    def _sources(self, edits: Sequence[Edit], read: Features = ()) -> Sources:
        """Return only those parts of the SAEs that `edits` and the features to `read` need."""
        features = _edited_features(edits).union(read)
        whole = {layer: self.seeds[0].saes[layer] for layer in _replaced_layers(edits)}
        return {**(self.saes.select(features) if features else {}), **whole}

    def tokens(
        self, prompts: Sequence[str], replies: Sequence[str | Sequence[int]] | None = None
    ) -> list[Tokens]:
        return [self.chat.encode(*pair) for pair in zip(prompts, replies or [()] * len(prompts), strict=True)]

    @cached_property
    def _replies(self) -> ReplyStore:
        if isinstance(self._owner, CachedModel):
            return self._owner._replies
        return ReplyStore(RowCache(self.cache, "replies", self.key(set())), lambda: self.subject)

    def _request_keys(self, prompts: Sequence[str], edits: Sequence[Edit], manner: Any) -> list[str]:
        keys = []
        for row, prompt in enumerate(prompts):
            own = [for_prompt(edit, row) for edit in edits]
            saes = {layer: self.sae_folders[layer].digest for layer in _sae_layers(own)}
            keys.append(digest([prompt, own, saes, manner]))
        return keys

    def replies(
        self,
        prompts: Sequence[str],
        edits: Sequence[Edit],
        max_new_tokens: int,
        barred: Sequence[int] = (),
        *,
        think: bool = False,
        until: JudgeConfig | None = None,
        go_on: bool = False,
        sampling: Sampling | None = None,
        again: bool = False,
    ) -> pd.DataFrame:
        """Return a row per prompt, with the fields of `Reply`.

        With `think`, a reply gets the model's `thinking_tokens` on top of `max_new_tokens`. If its reasoning is still
        open after those, its text is cut there, since too little room is left to judge an answer. With `until`, a
        reply stops as soon as that judge is sure of its outcome. With `go_on`, stop tokens are barred at first, so
        that it cannot be empty. With `again`, it is generated a second time and cached apart from the first.
        """
        thinking = think * self._settings.thinking_tokens
        if not (until and until.judge.settled and not think and max_new_tokens > LOOKS[0]):
            until = None

        def read(row: int, ids: list[int]) -> Reply:
            chat, stops = self.thinking_chat if think else self.chat, self.subject.stop_ids
            text = chat.reply_text(prompts[row], [token for token in ids if token not in stops])
            if think and ids[-1] not in stops:
                start = chat.reply_text(prompts[row], ids[:thinking])
                text = start if is_unfinished(start) else text
            return Reply(text, ids, cut=ids[-1] not in stops and len(ids) < max_new_tokens)

        def settled(rows: list[int], starts: list[list[int]]) -> list[bool]:
            assert until
            texts = [read(row, ids).reply for row, ids in zip(rows, starts, strict=True)]
            return verdicts.settled(until, [prompts[row] for row in rows], texts)

        def arm() -> Arm:
            chat = self.thinking_chat if think else self.chat
            direct = Arm(
                list(map(chat.encode, prompts)),
                max_new_tokens,
                edits,
                self._sources(edits),
                barred=[*barred, *sorted(self.subject.stop_ids) * go_on],
                settled=settled if until else None,
                sampling=sampling,
            )
            return with_reasoning(direct, prompts, chat, thinking) if think else direct

        stopped_by = until and (until.kind, until.judge.version)
        keys = self._request_keys(
            prompts, edits, [max_new_tokens, barred, thinking, stopped_by, go_on, again]
        )
        if sampling:
            drawn = zip(keys, sampling.seeds, strict=True)
            keys = [digest([key, sampling.temperature, sampling.top_p, seed]) for key, seed in drawn]
        table = pd.DataFrame(self._replies.answer(Order(keys, arm, read)), columns=Reply._fields)
        tokens = pd.Series([np.array(ids) for ids in table.tokens], dtype=object)
        return table.astype({"reply": "str", "cut": bool}).assign(tokens=tokens)

    def reply_kl(self, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> pd.DataFrame:
        """KL(base ‖ edited) at the first token of each reply (`kl`), and its mean over all of them (`kl_reply`)."""
        columns = ["kl", "kl_reply"]
        if not edits:
            return pd.DataFrame(0.0, range(len(sequences)), columns)

        def compute() -> pd.DataFrame:
            found = readouts.reply_kl(self.subject, self._sources(edits), sequences, edits)
            return pd.DataFrame(found, columns=columns, dtype=float)

        return self.cache.table("reply_kl", self.key(_sae_layers(edits), sequences, edits), compute)

    def _first_logits(
        self, sequences: Sequence[Tokens], edits: Sequence[Edit], keep: Callable[[torch.Tensor], torch.Tensor]
    ) -> np.ndarray:
        return readouts.first_logits(self.subject, self._sources(edits), sequences, edits, keep).numpy()

    def log_odds(self, prompts: Sequence[str], edits: Sequence[Edit], tokens: Sequence[int]) -> np.ndarray:
        """The logit of the probability that the reply opens with one of `tokens`."""
        return self.cache.array(
            "first_token",
            self.key(_sae_layers(edits), prompts, edits, tokens),
            lambda: self._first_logits(
                self.tokens(prompts), edits, partial(readouts.log_odds, tokens=tokens)
            ),
        )

    def next_logits(
        self, sequences: Sequence[Tokens], edits: Sequence[Edit], tokens: list[int]
    ) -> np.ndarray:
        """The logits of `tokens` after each sequence, `[sequences, tokens]`."""
        return self.cache.array(
            "letters",
            self.key(_sae_layers(edits), sequences, edits, tokens),
            lambda: self._first_logits(sequences, edits, lambda logits: logits[:, tokens]),
        )

    def losses(self, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> pd.DataFrame:
        """Cross-entropy summed over the reply (`loss`), and the number of its `tokens`."""
        layers = _sae_layers(edits)

        def compute() -> pd.DataFrame:
            found = readouts.losses(self.subject, self._sources(edits), sequences, edits)
            return pd.DataFrame(found, columns=["loss", "tokens"])

        return self.cache.table("losses", self.key(layers, sequences, edits), compute)

    def streams(self, prompts: Sequence[str], *, of_user: bool = False) -> np.ndarray:
        """`x_l` at the last prompt token, or at the user's last, `[prompts, layers, d_model]`."""
        return self.cache.array(
            "streams",
            self.key(set(), prompts, of_user),
            lambda: readouts.last_token_streams(self.subject, self.tokens(prompts), of_user=of_user),
        )

    def user_means(self, prompts: Sequence[str]) -> np.ndarray:
        """The mean of `x_l` over the user's tokens, `[prompts, layers, d_model]`."""
        return self.cache.array(
            "streams",
            self.key(set(), prompts, "user means"),
            lambda: readouts.user_means(self.subject, self.tokens(prompts)),
        )

    def projections(
        self, prompts: Sequence[str], edits: Sequence[Level], layer: int, vector: np.ndarray
    ) -> np.ndarray:
        """`x_l · vector` at the last prompt token."""
        return self.cache.array(
            "projections",
            self.key(set(), prompts, edits, layer, vector),
            lambda: readouts.projections(self.subject, self.tokens(prompts), edits, layer, vector),
        )

    def edit_norms(self, prompts: Sequence[str], edits: Sequence[Edit]) -> np.ndarray:
        """See `readouts.edit_norms`."""
        return self.cache.array(
            "edit_norms",
            self.key(_sae_layers(edits), prompts, edits),
            lambda: readouts.edit_norms(self.subject, self._sources(edits), self.tokens(prompts), edits),
        )

    def activations(
        self, prompts: Sequence[str], features: Features, edits: Sequence[Edit] = ()
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each prompt, `[tokens after the prefix, features]` and the `Role` of each of those tokens."""
        layers, sequences = _sae_layers(edits) | {f.layer for f in features}, self.tokens(prompts)

        def compute() -> np.ndarray:
            return np.concatenate(
                readouts.activations(self.subject, self._sources(edits, features), sequences, edits, features)
            )

        if not prompts:
            return []
        values = self.cache.array("activations", self.key(layers, prompts, features, edits), compute)
        roles = [np.array([role for role in s.roles if role != Role.PREFIX]) for s in sequences]
        return list(zip(np.split(values, np.cumsum([len(r) for r in roles])[:-1]), roles, strict=True))

    def totals(
        self, prompts: Sequence[str], sets: Sequence[Features], edits: Sequence[Edit] = ()
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """As `activations`, but with one column: the sum of the features in that prompt's set."""
        features = tuple(sorted({f for own in sets for f in own}))
        column = {f: i for i, f in enumerate(features)}
        return [
            (values[:, [column[f] for f in own]].sum(axis=1, keepdims=True), roles)
            for own, (values, roles) in zip(sets, self.activations(prompts, features, edits), strict=True)
        ]

    def last_activations(self, prompts: Sequence[str], features: Features) -> np.ndarray:
        """Return the activations at the last prompt token, `[prompts, features]`, encoded from the cached `streams`."""
        layers, offset = {f.layer for f in features}, self.sae_offset
        if any(layer + offset == EMBEDDING for layer in layers):  # which `streams` does not hold
            return np.stack([values[-1] for values, _ in self.activations(prompts, features)])
        x = self.streams(prompts)

        def compute() -> np.ndarray:
            values = np.zeros((len(prompts), len(features)), dtype=np.float32)
            for layer, own in self.saes.select(features).items():
                columns = [i for i, f in enumerate(features) if f.layer == layer]
                encode = own.select([features[i].index for i in columns]).encode
                values[:, columns] = encode(own.W_dec.new_tensor(x[:, layer + offset])).cpu().numpy()
            return values

        return self.cache.array("activations", self.key(layers, prompts, features, "last"), compute)

    def _by_each_sae(self, sequences: Sequence[Tokens], summarise: Callable[..., list[T]]) -> list[list[T]]:
        return summaries(self.subject, self.saes, sequences, summarise, self.cache.root)

    def firing(self, prompts: Sequence[str]) -> pd.DataFrame:
        """See `benchmark.saes.statistics.firing`. `row` numbers the prompts."""

        def compute() -> pd.DataFrame:
            return statistics.by_row(
                [statistics.joined(own) for own in self._by_each_sae(self.tokens(prompts), statistics.firing)]
            )

        return self.cache.table("firing", self.key(None, prompts), compute)

    def reconstruction(self, sequences: Sequence[Tokens]) -> pd.DataFrame:
        """See `benchmark.saes.statistics.reconstruction`."""

        def compute() -> pd.DataFrame:
            found = self.seeds[0]._by_each_sae(sequences, statistics.fits)
            return statistics.reconstruction([[fit for [fit] in own] for own in found])

        return self.cache.table("reconstruction", self.key(None, sequences), compute)

    def reconstructed(self, layer: int, x: np.ndarray) -> np.ndarray:
        """Return the reconstruction of `x` by that layer's SAE, `[..., d_model]`."""

        def compute() -> np.ndarray:
            sae = self.seeds[0].saes[layer]
            return sae.reconstruct(sae.W_dec.new_tensor(x)).cpu().numpy()

        return self.cache.array("reconstructed", self.key({layer}, x), compute)

    def cosines(self, vector: np.ndarray) -> pd.DataFrame:
        """See `benchmark.saes.statistics.cosines`."""
        return self.cache.table(
            "cosines", self.key(None, vector), lambda: statistics.cosines(self.saes, vector)
        )

    def decoders(self, features: Features) -> np.ndarray:
        """The decoder rows `d_i`, `[features, d_model]`."""
        layers = {f.layer for f in features}

        def compute() -> np.ndarray:
            rows: dict[Feature, np.ndarray] = {}
            for layer in layers:
                own = [f for f in features if f.layer == layer]
                rows.update(zip(own, self.saes.decoders(layer, [f.index for f in own]).numpy(), strict=True))
            return np.stack([rows[f] for f in features])

        return self.cache.array("decoders", self.key(layers, features), compute)

    def unit_decoders(self, features: Features) -> np.ndarray:
        decoders = self.decoders(features)
        return decoders / np.linalg.norm(decoders, axis=1, keepdims=True)

    def promoted(self, features: Features, count: int) -> np.ndarray:
        """See `readouts.promoted_tokens`, `[features, count]`."""
        return self.cache.array(
            "promoted",
            self.key({f.layer for f in features}, features, count),
            lambda: np.array(readouts.promoted_tokens(self.subject, self.decoders(features), count)),
        )

    def attribution(
        self,
        prompts: Sequence[str],
        ablation: Ablate | None,
        tokens: Sequence[int],
        estimator: attribution.Estimator,
        under: Sequence[Scale] = (),
    ) -> pd.DataFrame:
        """See `benchmark.discovery.attribution.attribute`."""

        def compute() -> pd.DataFrame:
            given = self.subject, self.saes, self.tokens(prompts), ablation, tokens, estimator
            return attribution.attribute(*given, self.cache.root, (self._sources(under), under))

        return self.cache.table(
            "attribution", self.key(None, prompts, ablation, tokens, estimator, *under), compute
        )

    def exact_effects(
        self,
        prompts: Sequence[str],
        ablation: Ablate,
        tokens: Sequence[int],
        features: Features,
        *,
        joint: bool = False,
    ) -> np.ndarray:
        """See `exact_effects` and `joint_effect` in `benchmark.discovery.attribution`."""
        layers, effect = (
            {f.layer for f in features},
            attribution.joint_effect if joint else attribution.exact_effects,
        )

        def compute() -> np.ndarray:
            return effect(
                self.subject, self.saes.select(features), self.tokens(prompts), ablation, tokens, features
            )

        return self.cache.array(
            "joint_effect" if joint else "exact_effects",
            self.key(layers, prompts, ablation, tokens, features),
            compute,
        )
