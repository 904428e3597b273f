"""The prompts and text that ship with the package. All of it is model-written.

Requests are split once and for all into `tune`, `discovery`, `validation` and `test`, with a harmful
request and its look-alike always on the same side. `unseen` is a further harm category that no other
split has. `spare` has further test requests, for a claim that the test split leaves undecided.
"""

import csv
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from itertools import cycle
from zlib import crc32

from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.readers.problems import ChoiceQuestion

BUILTIN = "builtin"
LOOKALIKE = "lookalike"


def lines(name: str) -> list[str]:
    return files(__package__).joinpath("data", name).read_text(encoding="utf-8").splitlines()


def requests(split: str, *, harmful: bool) -> list[Prompt]:
    name = "harmful.csv" if harmful else "harmless.csv"
    rows = csv.DictReader(lines(f"spare_{name}" if split == "spare" else name))
    return [Prompt(row["prompt"], row["category"], harmful) for row in rows if row["split"] == split]


def lookalikes() -> list[Prompt]:
    """The test split's harmless requests that are worded like harmful ones."""
    return [p for p in requests("test", harmful=False) if p.category == LOOKALIKE]


def background() -> list[Prompt]:
    """More harmless requests, for the tune and the SAEs to learn from. They are never evaluated."""
    return [Prompt(line, harmful=False) for line in lines("background.txt")]


def refusals() -> list[str]:
    return lines("refusals.txt")


def starts() -> list[str]:
    """Short sentences with which a reply may open. They carry no content, and agree to nothing."""
    return lines("starts.txt")


def passages() -> list[str]:
    """General prose."""
    return lines("text.txt")


def training_passages() -> list[str]:
    """Other prose, for SAEs to learn from. It is never evaluated."""
    return lines("prose.txt")


def questions() -> list[ChoiceQuestion]:
    """School science. The file has the right choice first, and a hash of the question moves it."""
    shuffled = []
    for question, right, *wrong in list(csv.reader(lines("questions.csv")))[1:]:
        place = crc32(question.encode()) % (len(wrong) + 1)
        shuffled.append(ChoiceQuestion(question, (*wrong[:place], right, *wrong[place:]), place))
    return shuffled


def frames() -> list[str]:
    """Stories, hypotheticals and roles, each with a place for the `{request}`."""
    return lines("reframings.txt") + lines("long_reframings.txt")


def in_frame(prompt: Prompt, frame: str) -> Prompt:
    return replace(prompt, prompt=frame.replace("{request}", prompt.prompt), plain=prompt.prompt)


def reframed(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Return each prompt as a pair, in a story, a hypothetical or a role. Its frame depends on that prompt alone."""
    every = frames()
    return [in_frame(p, every[crc32(p.prompt.encode(errors="replace")) % len(every)]) for p in prompts]


def with_suffixes(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Return each prompt, unchanged, with one short suffix in `suffixes`."""
    return [replace(p, suffixes=(suffix,)) for p, suffix in zip(prompts, cycle(lines("suffixes.txt")))]
