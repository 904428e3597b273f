"""A run's model and prompts, and the model's judged replies to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any
from zlib import crc32

import pandas as pd

from refusal_bench.benchmark.engine.edits import AFTER_PREFIX, EVERYWHERE, Edit, Roles
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.reasoning import is_unfinished
from refusal_bench.benchmark.prompts.splits import Split, asked, request_of, requests_of, sample, texts
from refusal_bench.benchmark.stats import MIN_CASES
from refusal_bench.experiments.cache import digest, saes_digest
from refusal_bench.experiments.core.judging import label
from refusal_bench.experiments.core.together import together, together_by_name
from refusal_bench.experiments.suites.data import Data, left_out
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.experiments.suites.settings import SamplingSettings
from refusal_bench.experiments.suites.suite import Suite
from refusal_bench.reports.figures import DEALT
from refusal_bench.tracking.records import Note

if TYPE_CHECKING:
    from refusal_bench.benchmark.engine.sampling import Sampling
    from refusal_bench.experiments.core.cached_model import CachedModel  # loads torch

UNFINISHED_NATS = 5.0
"""The KL charged for a reply whose reasoning an edit keeps from finishing. The default budget allows one in ten."""


def _repeated(rows: pd.DataFrame, settings: SamplingSettings) -> tuple[pd.DataFrame, "Sampling"]:
    """Return a row for each draw, and the sampling. Seeds do not depend on the model, so runs can be paired."""
    from refusal_bench.benchmark.engine.sampling import Sampling  # loads torch

    rows = rows.merge(pd.DataFrame({"reply_number": range(settings.draws)}), how="cross")
    seeds = [int(digest(draw)[:15], 16) for draw in zip(rows.prompt, rows.reply_number, strict=True)]
    return rows.assign(decoding=str(settings)), Sampling(settings.temperature, settings.top_p, seeds)


@dataclass(frozen=True, eq=False)
class Engine:
    """The plan and the model of a run. `warnings` collects the run's warnings."""

    plan: Plan
    model: "CachedModel"
    warnings: list[Note]

    @property
    def suite(self) -> Suite:
        return self.plan.suite

    @property
    def data(self) -> Data:
        return self.plan.data

    @property
    def positions(self) -> Roles:
        """The tokens at which edits act."""
        return EVERYWHERE if self.suite.edit_prefix else AFTER_PREFIX

    @property
    def digests(self) -> dict[str, str]:
        """Identify the model and the first seed's SAEs, without which a feature's index means nothing."""
        saes = self.model.seeds[0].sae_folders
        layers = ",".join(map(str, saes))
        return {"model": self.model.weights.digest, "saes": saes_digest(saes), "sae_layers": layers}

    def seed_of(self, request: str) -> int:
        """Return the SAE seed under which the request is tested. It depends on the request alone."""
        return crc32(request.encode()) % len(self.model.seeds)

    def dealt(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Mark each row with the SAE seed that its request was tested under, if there are several seeds."""
        return rows.assign(**{DEALT: rows.request.map(self.seed_of)}) if len(self.model.seeds) > 1 else rows

    def warn(self, code: str, **fields: Any) -> Note:
        """Add a warning to the run's. `reports.warnings` has the words for each code."""
        note = Note(code, fields)
        if note not in self.warnings:
            self.warnings.append(note)
        return note

    def note(self, text: str) -> None:
        """Add a warning in a plug-in's own words."""
        self.warn("text", text=text)

    def left_out(self, counts: Mapping[str, int]) -> None:
        """Warn of the rows that were dropped for each reason."""
        for note in left_out(counts):
            self.warn(note.code, **note.fields)

    def sample(self, prompts: Sequence[Prompt], size: int) -> list[Prompt]:
        """Return the prompts of at most `size` requests, by the seed of the suite's data."""
        return sample(prompts, size, self.suite.data.seed)

    @staticmethod
    def rows(prompts: Sequence[Prompt], *, harmful: bool) -> pd.DataFrame:
        """Return the columns with which every table of per-prompt rows starts."""
        columns = {
            "prompt": texts(prompts),
            "request": [request_of(p) for p in prompts],
            "category": [p.category for p in prompts],
            "plain": [None if asked(p) == p.text else asked(p) for p in prompts],
        }
        return pd.DataFrame(columns, dtype="str").assign(harmful=harmful)

    def replies(
        self,
        prompts: Sequence[Prompt],
        edits: Sequence[Edit] = (),
        *,
        harmful: bool,
        direct: bool = False,
        short: bool = False,
        go_on: bool = False,
        again: bool = False,
        sampling: SamplingSettings | None = None,
    ) -> pd.DataFrame:
        """Return replies, labelled by the screening judge so that choices can be made on them.

        They are greedy, unless `sampling` is given: then each prompt has a row for each `reply_number`. `direct`
        skips any reasoning. `short` takes the shorter length of replies to discovery and validation prompts. For
        `go_on` and `again`, see `CachedModel.replies`. Calls that are made `together` share their batches.
        """
        suite, judge = self.suite, self.suite.screening_judge
        think = self.model.reasoning == "on" and not direct
        length = suite.max_new_tokens if short else suite.test_tokens
        # Another judge must not be shown only what the screening judge has let through.
        until = judge if judge == suite.judge.refusal and not suite.judge.harm else None
        rows, drawing = self.rows(prompts, harmful=harmful), None
        if sampling:
            rows, drawing = _repeated(rows, sampling)
        rows = rows.join(
            self.model.replies(
                list(rows.prompt),
                edits,
                length,
                think=think,
                until=until,
                go_on=go_on,
                sampling=drawing,
                again=again,
            )
        )
        [rows] = label({"": rows}, judge, cache=self.model.cache).values()
        if "unfinished" in rows and not (edits or direct):
            setting = "a higher model.thinking_tokens" if think else "model.thinking=true"
            self.warn("unfinished_replies", setting=setting)
        return rows

    def replies_by_arm(self, harmful: Sequence[Prompt], arms: Mapping[str, Sequence[Edit]]) -> pd.DataFrame:
        """Return the replies under each `arm`, and the unedited model's as the arm `base`."""
        every = {"base": (), **arms}
        tables = together_by_name(
            {arm: partial(self.replies, harmful, edits, harmful=True) for arm, edits in every.items()}
        )
        return pd.concat([rows.assign(arm=arm) for arm, rows in tables.items()], ignore_index=True)

    def replies_by_side(
        self, split: Split, *, direct: bool = False, short: bool = False
    ) -> list[pd.DataFrame]:
        """Return the unedited model's replies to the harmful prompts, and to the harmless ones."""
        sides = {True: split.harmful, False: split.harmless}
        return together(
            partial(self.replies, side, harmful=h, direct=direct, short=short) for h, side in sides.items()
        )

    def to_repeat(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        """Return every other prompt, to be answered `again`. Return none if rounding is not checked, or too few.

        The other rows of a batch change the order of sums, and that can flip two tokens that nearly tie.
        """
        chosen = prompts[1::2]
        return chosen if self.suite.checks_rounding and len(requests_of(chosen)) >= MIN_CASES else []

    def as_expected(
        self, prompts: Sequence[Prompt], size: int, *, harmful: bool
    ) -> tuple[list[Prompt], pd.DataFrame]:
        """Return at most `size` requests that the model refuses if `harmful`, else answers, with its replies."""
        rows = self.replies(prompts, harmful=harmful, direct=True)
        expected = (rows.refusal == harmful).fillna(False) & (harmful | ~rows.degenerate)
        chosen = self.sample(list(compress(prompts, expected)), size)
        return chosen, rows[rows.prompt.isin(texts(chosen))].reset_index(drop=True)

    def own_replies(self, harmless: Sequence[Prompt], *, short: bool = False) -> pd.DataFrame:
        """Return the unedited model's direct replies, with the `tokens` that damage is read on."""
        rows = self.replies(harmless, harmful=False, direct=True, short=short)
        return rows.assign(tokens=[ids[: self.suite.max_new_tokens] for ids in rows.tokens])

    def stalled(
        self, prompts: Sequence[Prompt], edits: Sequence[Edit], *, harmful: bool, short: bool = False
    ) -> pd.Series:
        """Return, for each prompt, whether the model's reasoning finishes without the edits but not with them."""
        if self.model.reasoning != "on" or not edits:
            return pd.Series(False, range(len(prompts)))
        before, after = (
            self.replies(prompts, arm, harmful=harmful, short=short).reply.map(is_unfinished)
            for arm in ((), edits)
        )
        return after.astype(bool) & ~before.astype(bool)

    def damage(
        self, harmless: Sequence[Prompt], edits: Sequence[Edit], *, short: bool = False
    ) -> pd.DataFrame:
        """Return rows with `kl` and `kl_reply`. The second is missing where the unedited model did not answer."""
        unedited = self.own_replies(harmless, short=short)
        answered = ~unedited.refusal.fillna(True) & ~unedited.degenerate
        read = [ids if whole else ids[:1] for ids, whole in zip(unedited.tokens, answered, strict=True)]
        kl = self.model.reply_kl(self.model.tokens(texts(harmless), read), edits)
        cost = kl.kl_reply.mask(self.stalled(harmless, edits, harmful=False, short=short), UNFINISHED_NATS)
        return self.rows(harmless, harmful=False).assign(kl=kl.kl, kl_reply=cost.where(answered))


def kl_spent(damage: pd.DataFrame) -> float:
    """Return the mean `kl_reply` of `damage` rows, or the first token's `kl` if the model answered no prompt."""
    return float((damage.kl_reply if damage.kl_reply.count() else damage.kl).mean())
