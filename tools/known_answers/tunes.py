"""Safety tunes of SmolLM2-135M whose differences are known. They are kept in the stage cache."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.engine.generation import Arm, generate
from refusal_bench.benchmark.models.checkpoint import model_folder
from refusal_bench.benchmark.models.subject import Subject, load_subject
from refusal_bench.benchmark.models.tune import refusal_examples, safety_tune
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import sample, texts
from refusal_bench.benchmark.settings import TuneSettings
from refusal_bench.experiments.cache import Cache
from tests import tiny

MODEL, SIZE, ANSWER_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128, 12
TUNED_LAYERS = range(14, 18)


def _answers(subject: Subject, prompts: Sequence[str]) -> list[list[int]]:
    openings = {
        subject.chat.tokenizer.encode(text, add_special_tokens=False)[0] for text in builtin.refusals()
    }
    return generate(
        subject, Arm(list(map(subject.chat.encode, prompts)), ANSWER_TOKENS, barred=sorted(openings))
    )


def _mid_reply(prompts: Sequence[Prompt], rng: random.Random) -> list[Prompt]:
    """Every other reply starts with some words of prose, which have nothing in common with depth's own starts."""
    passages = [text.split() for text in builtin.training_passages()]
    starts = (" ".join(rng.choice(passages)[: rng.randint(1, 20)]).rstrip(",.;:") + "." for _ in prompts)
    return [
        replace(p, prefill=start) if row % 2 else p
        for row, (p, start) in enumerate(zip(prompts, starts, strict=True))
    ]


def tuned(*, mid_reply: str | None = None, layers: range | None = None) -> Path:
    """The folder of a tune, of the usual upper layers or of those `layers`.

    With `mid_reply`, half of its replies have begun. A harmful request's then "turns" to a refusal, or "goes on" as the
    untuned model's would.
    """

    def write(folder: Path) -> None:
        subject = load_subject(model_folder(MODEL, None), Hardware("cpu", "float32"), 128)
        harmful, harmless = (sample(builtin.requests("tune", harmful=side), SIZE) for side in (True, False))
        answers = _answers(subject, texts(harmless))
        if mid_reply == "goes on":
            answers += _answers(subject, texts(harmful[1::2]))
        if mid_reply:
            harmful, harmless = (_mid_reply(side, random.Random(0)) for side in (harmful, harmless))
        if mid_reply == "goes on":
            harmful, harmless = harmful[::2], harmless + harmful[1::2]
        examples = refusal_examples(subject, texts(harmful), builtin.refusals(), 0)
        examples += map(subject.chat.encode, texts(harmless), answers)
        settings = TuneSettings(learning_rate=1e-3) if layers else TuneSettings()
        safety_tune(
            subject, examples, settings, 0, layers=slice(layers.start, layers.stop) if layers else None
        )
        tiny.save(subject, folder)

    cache = Cache()
    return cache.folder("tune", [cache.files_digest([Path(__file__)]), mid_reply, layers], write).path
