"""The Lightning module that writes replies, to any number of requests with edits of their own.

A request is one prompt of an arm. Each arm's requests are cut into cohorts of similar length, which Lightning deals out
to the ranks. On the fast route, a rank's cohorts share one rolling batch, and each joins it as soon as finished
replies have left room. On the other routes, each cohort is one call of the model's own `generate`.
"""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.devices import ranks
from refusal_bench.benchmark.devices.backend import exhausted, give_back
from refusal_bench.benchmark.devices.hardware import reply_slots
from refusal_bench.benchmark.devices.trainer import predict
from refusal_bench.benchmark.engine.batching import check_inputs, free_memory, similar_lengths, too_large
from refusal_bench.benchmark.engine.edits import Edit
from refusal_bench.benchmark.engine.hooks import make_hooks
from refusal_bench.benchmark.engine.sampling import Sampling, greedy, sample
from refusal_bench.benchmark.models.chat import ChatFormat, Role, Tokens
from refusal_bench.benchmark.models.decoding import RollingBatch, slots_needed
from refusal_bench.benchmark.models.passes import PlainPass, collate
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.saes.dictionary import Sources

Settled = Callable[[list[int], list[list[int]]], Sequence[bool]]
"""Given the numbers of some prompts and their replies so far, which of those need not go on."""

LOOKS = (32, 64, 128, 256, 512)
"""The usual lengths at which a reply may be found settled."""
_COHORTS_IN_A_BATCH = 4


@dataclass(frozen=True, eq=False)
class Arm:
    """Prompts that are answered alike, each under its own part of `edits`. `saes` are those that the edits name.

    No reply opens with a `barred` token. At each of the `looks`, the `settled` replies are cut off.
    """

    prompts: Sequence[Tokens]
    max_new_tokens: int
    edits: Sequence[Edit] = ()
    saes: Sources = field(default_factory=dict)
    barred: Sequence[int] = ()
    settled: Settled | None = None
    looks: Sequence[int] = LOOKS
    sampling: Sampling | None = None
    chat: ChatFormat | None = None
    """The format of the prompts, if it is not the subject's."""


class Request(NamedTuple):
    arm: Arm
    row: int


Replies = Mapping[Request, list[int]]


@dataclass(frozen=True, eq=False)
class _Cohort:
    arm: Arm
    rows: Sequence[int]

    @property
    def width(self) -> int:
        return max(len(self.arm.prompts[row]) for row in self.rows)

    @property
    def slots(self) -> int:
        return slots_needed(len(self.rows), self.width, self.arm.max_new_tokens)


class _Writer:
    """Chooses the tokens of one cohort. No setting of the checkpoint's generation config takes part."""

    def __init__(self, cohort: _Cohort, stop_id: int) -> None:
        self._arm, self._rows, self._stop_id = cohort.arm, cohort.rows, stop_id
        self._length = 0
        self.replies: dict[Request, list[int]] = {Request(cohort.arm, row): [] for row in cohort.rows}

    def choose(self, alive: Tensor, logits: Tensor) -> Tensor:
        arm, rows = self._arm, [self._rows[place] for place in alive.tolist()]
        if arm.barred and not self._length:
            logits = logits.index_fill(1, alive.new_tensor(arm.barred), -torch.inf)
        tokens = sample(logits, arm.sampling, rows, self._length) if arm.sampling else greedy(logits)
        replies = [self.replies[Request(arm, row)] for row in rows]
        for reply, token in zip(replies, tokens.tolist(), strict=True):
            reply.append(token)
        self._length += 1
        progress.worked(progress.WRITTEN_COST * len(rows) * ranks.size())
        looks = self._length in arm.looks and self._length < arm.max_new_tokens
        if arm.settled and looks and rows:
            ends = torch.tensor(arm.settled(rows, replies), device=tokens.device)
            return tokens.masked_fill(ends, self._stop_id)
        return tokens


class Generation(LightningModule):
    """`on_replies` is told of each cohort's replies as this rank finishes them.

    The model is not a submodule, because a trainer would move it to the CPU after every call.
    """

    def __init__(self, subject: Subject, on_replies: Callable[[Replies], None] = lambda _: None) -> None:
        super().__init__()
        self._subject, self._on_replies = subject, on_replies
        self._cohorts: list[_Cohort] = []
        self._started: list[_Cohort] = []
        self._replies: dict[Request, list[int]] = {}
        self._batch: RollingBatch | None = None

    def run(self, requests: Sequence[Request]) -> list[list[int]]:
        """Return each request's reply, with its stop token if it reached one. Ranks share the work, and all get all."""
        if not requests:
            return []
        self._cohorts = self._in_cohorts(requests)
        subject = self._subject
        with subject.packed.used(subject.model) if subject.route == "fast" else nullcontext():
            predict(self, range(len(self._cohorts)))
        mine = {i: self._replies[request] for i, request in enumerate(requests) if request in self._replies}
        content = zlib.crc32(repr([arm.prompts[row].ids for arm, row in requests]).encode())
        shares = ranks.exchange(f"{len(requests)} requests ({content:08x})", mine)
        replies = {number: reply for share in shares for number, reply in share.items()}
        self._cohorts, self._replies = [], {}
        give_back()
        return [replies[number] for number in range(len(requests))]

    def _in_cohorts(self, requests: Sequence[Request]) -> list[_Cohort]:
        """The longest replies come first, so that few are left to run on alone.

        Cohorts of the same prompts follow each other, so that the layers below their edits run once.
        """
        rows_by_arm = defaultdict(list)
        for arm, row in dict.fromkeys(requests):
            rows_by_arm[arm].append(row)
        for arm in rows_by_arm:
            check_inputs(self._subject, arm.prompts, arm.edits, arm.max_new_tokens)
        cohorts = [part for arm, rows in rows_by_arm.items() for part in self._cut(_Cohort(arm, rows))]
        return sorted(cohorts, key=lambda c: (-c.arm.max_new_tokens, [c.arm.prompts[r].ids for r in c.rows]))

    def _cut(self, cohort: _Cohort) -> list[_Cohort]:
        subject, arm = self._subject, cohort.arm
        most = max(1, subject.reply_rows // (_COHORTS_IN_A_BATCH if subject.route == "fast" else 1))
        parts = similar_lengths(subject, arm.prompts, cohort.rows, most, arm.max_new_tokens)
        return [_Cohort(arm, rows) for rows in parts]

    def predict_step(self, number: int | None, *_: Any) -> None:
        self._within_memory([] if number is None else self._cut(self._cohorts[number]), finish=False)

    def on_predict_end(self) -> None:
        self._within_memory([], finish=True)
        self._batch = None

    @torch.no_grad()
    def _within_memory(self, waiting: list[_Cohort], *, finish: bool) -> None:
        """Start the `waiting` cohorts. If memory runs out, all that are unfinished start again in half the batch."""
        while True:
            try:
                while waiting:
                    self._start(waiting.pop(0))
                while finish and self._batch:
                    self._batch.step()
                return
            except Exception as error:
                if not exhausted(error):
                    raise
            # Only out here has the traceback let go of the failed pass's tensors.
            unfinished, self._started, self._batch = self._started, [], None
            free_memory(self._subject)
            rows = min(self._subject.reply_rows, sum(len(cohort.rows) for cohort in unfinished))
            if self._subject.reply_rows == 1:
                raise too_large(unfinished[-1].width + unfinished[-1].arm.max_new_tokens)
            self._subject.fitting_reply_rows = (rows + 1) // 2
            waiting = [part for cohort in [*unfinished, *waiting] for part in self._cut(cohort)]

    def _rolling_batch(self, cohort: _Cohort) -> RollingBatch:
        """Return the batch, once it has room for the cohort."""
        rows = self._subject.reply_rows
        if self._batch is None:
            slots = [part.slots for whole in self._cohorts for part in self._cut(whole)]
            capacity = max(min(reply_slots(rows), sum(slots)), *slots, cohort.slots)
            self._batch = RollingBatch(self._subject, rows, capacity)
        while self._batch and not self._batch.has_room(len(cohort.rows), cohort.slots):
            self._batch.step()
        return self._batch

    def _start(self, cohort: _Cohort) -> None:
        subject, arm = self._subject, cohort.arm
        self._started.append(cohort)
        is_fast = subject.route_for(cohort.width + arm.max_new_tokens) == "fast"
        rolling = self._rolling_batch(cohort) if is_fast else None
        share = not any(Role.PREFIX in edit.roles for edit in arm.edits)
        batch = collate(subject, arm.prompts, cohort.rows, share=share, new_tokens=arm.max_new_tokens)
        hooks = make_hooks(
            replace(subject, chat=arm.chat) if arm.chat else subject, arm.saes, batch, arm.edits
        )
        progress.worked(int(batch.content.sum()) * ranks.size())
        writer = _Writer(cohort, min(subject.stop_ids))
        on_end = partial(self._end, cohort, writer)
        if rolling is None:
            PlainPass(subject, batch, hooks).decode(writer.choose, arm.max_new_tokens)
            on_end()
        else:
            rolling.admit(batch, hooks, writer.choose, arm.max_new_tokens, on_end)

    def _end(self, cohort: _Cohort, writer: _Writer) -> None:
        self._started.remove(cohort)
        self._replies |= writer.replies
        self._on_replies(writer.replies)


def generate(subject: Subject, *arms: Arm) -> list[list[int]]:
    """Return the reply to every prompt of the arms, in order."""
    return Generation(subject).run([Request(arm, row) for arm in arms for row in range(len(arm.prompts))])
