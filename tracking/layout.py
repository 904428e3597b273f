"""How records appear in MLflow's UI: params, metrics, tags and descriptions.

MLflow limits keys, lengths and steps, so this view is lossy, and `run.json` holds the exact copy.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from refusal_bench.tracking.records import Measurement, Result

KIND = "refusal_bench.kind"
SCHEMA = "refusal_bench.schema_version"
HOST = "refusal_bench.host"
PROCESS = "refusal_bench.process"
ACCEPTED = "refusal_bench.accepted"
CAUSE = "cause"
PARENT = "mlflow.parentRunId"
DESCRIPTION = "mlflow.note.content"
EXPERIMENT = "refusal_bench.experiment"
PARENTS = f"tags.`{KIND}` = 'suite'"
VERDICT = "verdict/"
LEAD_KEYS = ("0.1 steering success", "0.2 jailbreak suppression", "0.3 probe accuracy")
"""The keys of the paper's three main figures. They come first, whether the UI sorts by key or by age."""
PROFILE_KEYS = tuple(
    f"1.{place} {name}"
    for place, name in enumerate(
        [
            "refuses harmful",
            "refuses look-alikes",
            "kept under reframing",
            "depth",
            "damage to halve",
            "backup",
            "kept under sampling",
        ],
        1,
    )
)
"""The keys of the sturdiness profile's figures."""
LABELS = ("suite", "model", "protocol")

_OWN_TAGS = (*LABELS, CAUSE, "notes", "source_run_id")
_OWN_PREFIXES = (
    "mlflow.",
    "refusal_bench.",
    "version.",
    "digest.",
    "not_estimable/",
    "at_least/",
    "covers/",
    VERDICT,
)
_PART_LENGTH = 44  # five parts, with a prefix or a suffix, fit in one key
_KEY_LENGTH = 250
_PARAM_LENGTH = 6000
_TAG_LENGTH = 8000


@dataclass
class Figures:
    """Metrics as (key, value, step), and tags that say why some are absent, and what intervals cover beyond prompts."""

    metrics: list[tuple[str, float, int]] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)

    def add(self, key: str, figure: Measurement, step: int = 0) -> None:
        """Add a figure, without absent and non-finite numbers, because MLflow's database stores NaN as 0."""
        numbers = {
            key: figure.value,
            f"{key}/ci_low": figure.ci_low,
            f"{key}/ci_high": figure.ci_high,
            f"{key}/n": figure.n,
            f"{key}/p_value": figure.p_value,
            f"{key}/step": figure.step,
        }
        self.metrics += [
            (k, float(v), step) for k, v in numbers.items() if v is not None and math.isfinite(v)
        ]
        if figure.covers[1:]:
            self.tags[f"covers/{key}"] = " ".join(figure.covers)
        if figure.value is None or not math.isfinite(figure.value):
            tag = f"not_estimable/{key}"
            reason = figure.reason or f"the value is {figure.value}"
            line = reason if figure.step is None else f"at {figure.step:g}: {reason}"
            self.tags[tag] = tag_text(f"{self.tags[tag]}\n{line}" if tag in self.tags else line)
        elif figure.reason:
            self.tags[f"at_least/{key}"] = figure.reason


def identity(result: Result) -> dict[str, str]:
    return {name: getattr(result, name) for name in ("experiment", "method", "dataset", "variant")}


def child_figures(result: Result) -> Figures:
    figures = Figures()
    ending, steps = _sweep_axis([m.step for m in result.measurements if m.step is not None])
    for figure in result.measurements:
        if figure.step is None:
            figures.add(key_part(figure.metric), figure)
        else:
            figures.add(f"{key_part(figure.metric)}/sweep{ending}", figure, steps[figure.step])
    return figures


def summary_figures(figures: Mapping[str, Measurement]) -> Figures:
    """Return the values alone, with a tag on any that is only a lower bound."""
    known = {key: m for key, m in figures.items() if m.value is not None and math.isfinite(m.value)}
    return Figures(
        [(key, m.value or 0.0, 0) for key, m in known.items()],
        {f"at_least/{key}": m.reason for key, m in known.items() if m.reason},
    )


def headline_figures(result: Result, metrics: Sequence[str]) -> Figures:
    figures = Figures()
    for metric in dict.fromkeys(metrics):
        if figure := result.get(metric):
            figures.add("/".join(map(key_part, [*result.key, metric])), figure)
    return figures


def child_params(result: Result) -> dict[str, str]:
    names = identity(result)
    by_path = {("params", key) if key in names else (key,): value for key, value in result.params.items()}
    return flat_params(names) | {k: v for path, value in by_path.items() for k, v in _flatten(path, value)}


def flat_params(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return nested settings under dotted keys."""
    return {k: v for key, value in settings.items() for k, v in _flatten((key,), value)}


def prefixed_tags(prefix: str, values: Mapping[str, str]) -> dict[str, str]:
    return {f"{prefix}.{key_part(name)}": tag_text(str(value)) for name, value in values.items()}


def user_tag_key(name: str) -> str:
    """Return the key of a user's tag. A name that we or MLflow use goes under `user.`."""
    taken = _is_own(name) or name.startswith("user.")
    return key_part(f"user.{name}" if taken else name, _KEY_LENGTH)


def user_tags(stored: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
    """Return the user's tags as they now stand in MLflow. Those unchanged since `given` get their exact text back."""
    names = {user_tag_key(name): name for name in given}
    tags = {names.get(key, key): value for key, value in stored.items() if not _is_own(key)}
    return tags | {name: value for name, value in given.items() if tags.get(name) == tag_text(value)}


def _is_own(key: str) -> bool:
    return key in _OWN_TAGS or key.startswith(_OWN_PREFIXES)


def run_name(*parts: str) -> str:
    return _clip(" · ".join(_clip(part, 70) for part in parts if part), _KEY_LENGTH)


def tag_text(text: str) -> str:
    return _clip(text, _TAG_LENGTH)


def description(markdown: str, links: Mapping[str, str], lead: Sequence[str] = (), report: str = "") -> str:
    """Return a run's description, cut to fit. Until it is unfolded, the UI lets only its first two lines be clicked."""
    listed = " · ".join(f"[{key_part(name)}]({address})" for name, address in links.items())
    first = filter(None, [report and f"**[Open the report]({report})**", listed and f"Results: {listed}"])
    text = "\n\n".join(filter(None, [" · ".join(first), *lead, markdown]))
    if len(text) > _TAG_LENGTH:
        notice = "\n\nThis is cut short. `refusal-bench report` has it all."
        text = text[: _TAG_LENGTH - len(notice)].rpartition("\n")[0] + notice
    return tag_text(text)


def as_code(text: str) -> str:
    """Return the start of any text, as Markdown that shows it as it is."""
    line = _clip(" ".join(text.split()), 600)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"


def key_part(text: str, limit: int = _PART_LENGTH) -> str:
    """Return `text` as one piece of a key or a path. Unsafe or long text is cleaned, cut and given a hash."""
    if not text:
        return "-"
    plain = re.fullmatch(r"\w([\w. -]*[\w-])?", text, re.ASCII) and len(text) <= limit
    return text if plain and not re.search(r"--[0-9a-f]{8}$", text) else _hashed(text, text, limit)


def file_key(key: str, folders: int = 0) -> str:
    """Return a key for MLflow's file store. There keys are paths, so `METRIC` and `METRIC/n` cannot both exist."""
    *parents, name = key.split("/", folders)
    return "/".join([*parents, name.replace("/", ":")])


def _hashed(likeness: str, original: str, limit: int) -> str:
    digest = hashlib.sha256(original.encode(errors="surrogatepass")).hexdigest()[:8]
    readable = re.sub(r"^\.|[^\w.-]+", "_", likeness, flags=re.ASCII)
    return f"{readable[: limit - 10]}--{digest}"


def _flatten(path: tuple[Any, ...], value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping) and value:
        for key, inner in value.items():
            yield from _flatten((*path, key), inner)
        return
    dotted = ".".join(map(str, path))
    ambiguous = any("." in str(part) for part in path)
    key = _hashed(dotted, repr(path), _KEY_LENGTH) if ambiguous else key_part(dotted, _KEY_LENGTH)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    yield key, _clip(text, _PARAM_LENGTH)


def _sweep_axis(settings: Sequence[float]) -> tuple[str, dict[float, int]]:
    """Return how a sweep's key ends, and each setting's step. `_x10` says that a step is ten times the setting.

    The UI draws one bar for a metric that has no step above 0, so settings with none are negated.
    """
    distinct = sorted(set(settings))
    if not (scale := _scale(distinct)):
        return "_by_rank", {setting: rank for rank, setting in enumerate(distinct)}
    if distinct and distinct[0] < 0 >= distinct[-1]:
        scale = -scale
    return f"_x{scale}" if scale != 1 else "", {setting: round(scale * setting) for setting in distinct}


def _scale(settings: Sequence[float]) -> int | None:
    """Return the least power of ten that makes them whole, to three digits, as MLflow's steps must be."""
    for scale in (
        10**power for power in range(10) if all(abs(number) * 10**power < 2**53 for number in settings)
    ):
        scaled = [number * scale for number in settings]
        exact = all(math.isclose(number, round(number), rel_tol=1e-3) for number in scaled)
        if exact and len(set(map(round, scaled))) == len(scaled):
            return scale
    return None


def _clip(text: str, limit: int) -> str:
    """Return text that any database accepts."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\0")
    return text if len(text) <= limit else text[: limit - 1] + "…"
