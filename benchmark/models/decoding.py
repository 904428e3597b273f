"""Writing replies on the fast route, in one batch that rows join and leave.

Rows join in *cohorts*, each a batch of prompts with its own hooks. A cohort's prompts are read in a pass of their own.
After that, one call of the model gives the next token of every running row, and each cohort's hooks see its rows alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

from refusal_bench.benchmark.models.attention import PromptState, attending
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.paging import Pages, StepState, whole_pages
from refusal_bench.benchmark.models.passes import Batch, Choose, FastPass, Hooks, Positions, attached
from refusal_bench.benchmark.models.subject import Subject


def slots_needed(rows: int, prompt_tokens: int, new_tokens: int) -> int:
    """Return the most slots that a cohort can take, with any prefix that its rows share."""
    return rows * whole_pages(prompt_tokens + new_tokens) + whole_pages(prompt_tokens)


@dataclass(eq=False)
class _Cohort:
    """`running` has the slots of each row that is still being written, and `tokens` what those rows are fed next."""

    hooks: Hooks
    choose: Choose
    on_end: Callable[[], None]
    prefix: list[int]
    running: dict[int, list[int]]
    tokens_left: int
    tokens: list[int]


class RollingBatch:
    """At most `rows` replies at once, whose keys and values take at most `capacity` slots."""

    def __init__(self, subject: Subject, rows: int, capacity: int) -> None:
        self._subject, self._most_rows, self._capacity = subject, rows, capacity
        self._stop_ids, self._pages = subject.stop_ids, Pages(capacity)
        self._cohorts: list[_Cohort] = []

    def __len__(self) -> int:
        return sum(len(cohort.running) for cohort in self._cohorts)

    def has_room(self, rows: int, slots: int) -> bool:
        promised = sum(
            whole_pages(len(cohort.prefix))
            + sum(whole_pages(len(own) + cohort.tokens_left) for own in cohort.running.values())
            for cohort in self._cohorts
        )
        return len(self) + rows <= self._most_rows and promised + slots <= self._capacity

    def admit(
        self,
        batch: Batch,
        hooks: Hooks,
        choose: Choose,
        new_tokens: int,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Read the prompts. Each row is then fed what `choose` gives it, until that is a stop token or its last."""
        prompts = FastPass(self._subject, batch, hooks, keeps_state=True)
        logits = prompts.prompt()
        self._subject.plain_layers |= prompts.state.plain_layers
        real = batch.roles != Role.PAD
        prefix = self._pages.extend([], len(batch.shared))
        rows = [self._pages.extend([], length) for length in real.sum(dim=1).tolist()]
        self._store(prompts.state, real, prefix, list(chain(*rows)))
        cohort = _Cohort(hooks, choose, on_end, prefix, dict(enumerate(rows)), new_tokens, [])
        self._cohorts.append(cohort)
        self._advance(cohort, self._alive(cohort), logits)

    def _store(self, state: PromptState, real: Tensor, prefix: list[int], slots: list[int]) -> None:
        prefix_slots, own_slots = torch.tensor(prefix), torch.tensor(slots)
        for layer, kept in state.kept.items():
            self._pages.write(
                layer, own_slots, *(part.transpose(1, 2)[real.to(part.device)] for part in kept)
            )
            if prefix:
                self._pages.write(
                    layer, prefix_slots, *(part[0].transpose(0, 1) for part in state.prefix[layer])
                )

    def _alive(self, cohort: _Cohort) -> Tensor:
        return torch.tensor(list(cohort.running), device=self._subject.device)

    def _advance(self, cohort: _Cohort, alive: Tensor, logits: Tensor) -> None:
        """Choose each row's next token, and free the places of the rows that end with it."""
        chosen = cohort.choose(alive, logits).tolist()
        cohort.tokens_left -= 1
        cohort.tokens = []
        for row, token in zip(list(cohort.running), chosen, strict=True):
            if cohort.tokens_left and token not in self._stop_ids:
                cohort.tokens.append(token)
            else:
                self._pages.release(cohort.running.pop(row))
        if not cohort.running:
            self._pages.release(cohort.prefix)
            self._cohorts.remove(cohort)
            cohort.on_end()

    def step(self) -> None:
        """Give every running row one more token."""
        cohorts, device = list(self._cohorts), self._subject.device
        ids = torch.tensor([[token] for cohort in cohorts for token in cohort.tokens], device=device)
        roles = torch.full_like(ids, Role.REPLY)
        spans = [slice(*ends) for ends in pairwise(accumulate((len(c.running) for c in cohorts), initial=0))]
        places = [
            Positions(self._alive(cohort), roles[span], generated=True)
            for cohort, span in zip(cohorts, spans, strict=True)
        ]

        def by_cohort(site: int, x: Tensor, _: Positions) -> Tensor:
            for cohort, span, at in zip(cohorts, spans, places, strict=True):
                if site in cohort.hooks:
                    x[span] = cohort.hooks[site](x[span], at)
            return x

        hooks = {site: partial(by_cohort, site) for cohort in cohorts for site in cohort.hooks}
        rows = [
            cohort.prefix + self._pages.extend(own) for cohort in cohorts for own in cohort.running.values()
        ]
        with attached(self._subject, hooks, Positions(torch.arange(len(ids)), roles, generated=True)):
            logits = self._next_logits(ids, rows)
        for cohort, span, at in zip(cohorts, spans, places, strict=True):
            self._advance(cohort, at.alive, logits[span])

    def _next_logits(self, ids: Tensor, rows: list[list[int]]) -> Tensor:
        subject = self._subject
        state = StepState(self._pages, rows, subject.plain_layers, subject.device)
        mask = (state.slots > 0).long()
        with subject.packed.used(subject.model), attending(state.attend):
            output = subject.model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=mask.sum(dim=1, keepdim=True) - 1,
                use_cache=True,
                **{subject.cache_argument: state.as_cache(len(subject.layers))},
            )
        return output.logits[:, 0].to(ids.device)

    def finish(self) -> None:
        while self._cohorts:
            self.step()
