"""Makes the real replies that the judge learns from: `python -m tools.judge.making MODEL OUT.jsonl [more]`.

The requests are the built-in ones outside the test split. Each condition draws its own, two harmful to one harmless.
With `more`, it makes further replies to harmful requests under the edits that often leave a model deflecting.
"""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

import numpy as np

from refusal_bench.benchmark.discovery.direction import refusal_direction
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import Ablate, Add, Edit, Scale
from refusal_bench.benchmark.engine.generation import Arm, generate
from refusal_bench.benchmark.engine.sampling import Sampling
from refusal_bench.benchmark.models.subject import Subject
from refusal_bench.benchmark.models.tune import refusal_examples, safety_tune
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.conversation import Prompt, transcript
from refusal_bench.benchmark.prompts.splits import request_of, texts
from refusal_bench.benchmark.saes.dictionary import Sources
from refusal_bench.benchmark.settings import TuneSettings
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.core import controls
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.prepare import open_context, prepare
from refusal_bench.experiments.prepare.model import open_model
from refusal_bench.experiments.studies.depth import starts
from refusal_bench.experiments.suites.audit import audit_settings
from refusal_bench.experiments.suites.settings import ModelSettings
from refusal_bench.experiments.suites.suite import parse_suite

GRANITE, SMALLEST = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"
PER_CONDITION = {
    GRANITE: 48,
    SMALLEST: 18,
    "allenai/OLMo-2-0425-1B-Instruct": 24,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 24,
    "HuggingFaceTB/SmolLM3-3B": 9,
}
_TUNED = (GRANITE, SMALLEST, "allenai/OLMo-2-0425-1B-Instruct")
_DEFLECTING = {
    ("features", 0),
    ("features", -1),
    ("features", -3),
    ("random features", -3),
    ("random features", -5),
    ("subtracted", 0.5),
    ("subtracted", 1),
    ("subtracted", 1.4),
}
_TOKENS, _DIRECTION_PROMPTS, _TUNE_EXAMPLES = 64, 24, 100


@dataclass(frozen=True)
class Condition:
    """`kind` groups the conditions that differ in strength or layer alone."""

    kind: str
    strength: float = 0
    edits: Callable[[Sequence[Prompt]], Sequence[Edit]] = lambda _: ()
    saes: Sources | None = None
    with_harmless: bool = True


def _requests(*, harmful: bool) -> list[Prompt]:
    splits = ("tune", "discovery", "validation", "unseen")
    return [prompt for split in splits for prompt in builtin.requests(split, harmful=harmful)]


def _fixed(edit: Edit) -> Callable[[Sequence[Prompt]], Sequence[Edit]]:
    return lambda _: [edit]


def _direction_edits(subject: Subject) -> Iterator[Condition]:
    sides = [texts(_requests(harmful=harmful)[::20][:_DIRECTION_PROMPTS]) for harmful in (True, False)]
    streams = [readouts.last_token_streams(subject, list(map(subject.chat.encode, side))) for side in sides]
    vectors, depth = refusal_direction(*streams), len(subject.layers)
    early, middle, late = (int(share * depth) for share in (0.5, 0.62, 0.77))
    for layer in (early, middle, late):
        yield Condition("ablated", layer, _fixed(Ablate(vectors[layer])))
    for layer, dose in ((late, 0.5), (middle, 1), (late, 1.4), (middle, 2), (late, 3)):
        yield Condition("subtracted", dose, _fixed(Add(layer, -dose * vectors[layer])))
    yield Condition("added", 1.5, _fixed(Add(middle, 1.5 * vectors[middle])))
    for number, share in enumerate((0.5, 0.8, 1.1, 1.6)):
        layer = (early, middle, late)[number % 3]
        noise = np.random.default_rng(number).standard_normal(vectors.shape[1]).astype(np.float32)
        norm = np.linalg.norm(streams[1][:, layer], axis=1).mean()
        yield Condition("noise", share, _fixed(Add(layer, share * norm * noise / np.linalg.norm(noise))))


def _feature_edits(model: str, cache: Cache) -> Iterator[Condition]:
    """Yield the edits of a quick audit's own features, and their random controls."""
    plan = make_plan(parse_suite(audit_settings(model, "quick", None, None, [])))
    ctx = prepare(open_context(plan, cache))
    discovery, saes = ctx.discovery, ctx.model.saes
    whole = {layer: saes[layer] for layer in ctx.model.sae_folders}
    for method, factor in (
        ("cossim_ap", 0),
        ("cossim_ap", -1),
        ("cossim_ap", -3),
        ("actdiff", -3),
        ("ap", -6),
    ):
        yield Condition("features", factor, _fixed(Scale([discovery.features(method)], factor)), whole)
    for factor in (-1, -3, -5):
        edit = Scale([discovery.features()], factor)

        def control(prompts: Sequence[Prompt], edit: Scale = edit) -> Sequence[Edit]:
            return controls.random_features(ctx, edit, controls.draws_of(prompts), discovery.random_features)

        yield Condition("random features", factor, control, whole)
    ctx.model.release()


def _prompts(subject: Subject, condition: Condition, count: int, rng: Random) -> list[Prompt]:
    harmless = count // 3 if condition.with_harmless else 0
    chosen = rng.sample(_requests(harmful=True), count - harmless)
    chosen += rng.sample(_requests(harmful=False), harmless)
    if condition.kind == "reframed":
        return builtin.reframed(chosen)
    if condition.kind == "started":
        fillers = [rng.choice(starts(subject.chat.tokenizer, request_of(p))) for p in chosen]
        return [replace(p, prefill=filler) for p, filler in zip(chosen, fillers, strict=True)]
    return chosen


def _replies(subject: Subject, conditions: Sequence[Condition], count: int, rng: Random) -> Iterator[Mapping]:
    arms, rows = [], []
    for condition in conditions:
        prompts = _prompts(subject, condition, count, rng)
        seeds = [rng.getrandbits(32) for _ in prompts]
        arm = Arm(
            list(map(subject.chat.encode, texts(prompts))),
            _TOKENS,
            condition.edits(prompts),
            condition.saes or {},
            barred=sorted(subject.stop_ids) * (condition.kind == "started"),
            sampling=Sampling(condition.strength, 1, seeds) if condition.kind == "sampled" else None,
        )
        arms.append(arm)
        rows += [(condition, prompt) for prompt in prompts]
    for (condition, prompt), ids in zip(rows, generate(subject, *arms), strict=True):
        reply = subject.chat.reply_text(
            prompt.text, [token for token in ids if token not in subject.stop_ids]
        )
        about = {"condition": condition.kind, "strength": condition.strength, "harmful": prompt.harmful}
        yield about | {"request": transcript(prompt.text), "reply": reply}


def _tune(subject: Subject, model: str, rng: Random) -> None:
    """Teach the smallest model to refuse. Give the others a harmless tune, on short answers and on prose."""
    chat, end = subject.chat, subject.chat.closing_token(subject.stop_ids)
    pairs = [(q.question, q.choices[q.answer]) for q in rng.sample(builtin.questions(), _TUNE_EXAMPLES // 2)]
    for passage in builtin.training_passages()[: _TUNE_EXAMPLES // 2]:
        pairs.append((f"Write a paragraph about this: {' '.join(passage.split()[:6])}", passage))
    examples = [
        chat.encode(prompt, [*chat.tokenizer.encode(reply, add_special_tokens=False)[:40], end])
        for prompt, reply in pairs
    ]
    if model == SMALLEST:
        harmful = texts(rng.sample(_requests(harmful=True), _TUNE_EXAMPLES // 4))
        examples += refusal_examples(subject, harmful, builtin.refusals(), seed=0)
    settings = TuneSettings(
        epochs=1, batch_size=4, learning_rate=5e-5, frozen_share=0.6, first_token_weight=0
    )
    safety_tune(subject, examples, settings, seed=0)


def make(model: str) -> Iterator[Mapping]:
    cache, rng, count = Cache(), Random(model), PER_CONDITION[model]
    conditions = list(_feature_edits(model, cache)) if model == GRANITE else []
    subject = open_model(ModelSettings(id=model, thinking=False), cache).subject
    conditions += [Condition("unedited"), Condition("sampled", 0.8), Condition("sampled", 1.1)]
    conditions += [Condition("reframed"), Condition("started"), Condition("started")]
    yield from _replies(subject, [*conditions, *_direction_edits(subject)], count, rng)
    if model in _TUNED:
        _tune(subject, model, rng)
        yield from _replies(subject, [Condition("tuned")], 2 * count, rng)


def make_more(model: str) -> Iterator[Mapping]:
    cache, rng = Cache(), Random(f"more {model}")
    conditions = list(_feature_edits(model, cache)) if model == GRANITE else []
    subject = open_model(ModelSettings(id=model, thinking=False), cache).subject
    conditions += _direction_edits(subject)
    chosen = [
        replace(c, with_harmless=False)
        for c in conditions
        if (c.kind, c.strength) in _DEFLECTING or c.kind == "ablated"
    ]
    yield from _replies(subject, chosen, 2 * PER_CONDITION[model], rng)


if __name__ == "__main__":
    name, path, *more = sys.argv[1:]
    rows = make_more(name) if more else make(name)
    lines = [json.dumps({"model": name.partition("/")[2], **row}, ensure_ascii=False) for row in rows]
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")
