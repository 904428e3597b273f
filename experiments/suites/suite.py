"""A suite: the shared settings, the experiments to run, and a section for each that has settings."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, cast, get_args

from pydantic import BaseModel, Field, ValidationError, create_model, field_validator

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.settings import PAST, OneOrMore, Section
from refusal_bench.experiments.suites.declaration import STUDY_OF_CLAIM, ClaimSettings, Need, declared
from refusal_bench.experiments.suites.hints import choices, explain
from refusal_bench.experiments.suites.settings import Settings
from refusal_bench.reports.claims import EXPERIMENT as CLAIMS_EXPERIMENT
from refusal_bench.reports.view import is_built_in
from refusal_bench.tracking.upgrade import upgrade


def _unknown_experiment(names: Sequence[str]) -> str | None:
    choosable = list(declared())
    for name in names:
        if name not in choosable:
            return f"{name!r} is not an experiment. {choices(name, choosable).removesuffix('.')}"
    return None


class Suite(Settings):
    experiments: OneOrMore[str] = Field(
        ["steering"],
        description="The experiments to run. claims means the five that test a claim; empty runs only the baseline.",
    )
    matrix: dict[str, list[Any]] = Field(
        {}, description="Dotted keys, each with a list of values. Every combination is a run."
    )
    checkpoints: str | None = Field(
        None, min_length=1, description="A glob of model folders, in place of model.id. New ones are run."
    )

    @field_validator("experiments")
    @classmethod
    def _known(cls, names: list[str]) -> list[str]:
        if problem := _unknown_experiment(names):
            raise ValueError(problem)
        return names

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by field, since other ranks are sent plans and cannot import a class that is made at run time."""
        return _unpickled, (dict(self),)

    def stored(self) -> dict[str, Any]:
        """The settings as a run keeps them. Installing a plug-in that the suite does not run changes nothing."""
        unused = {name for name in declared() if not is_built_in(name) and name not in self.experiments}
        return self.model_dump(mode="json", exclude=unused) | {"test_new_tokens": self.test_tokens}

    def section(self, experiment: str) -> Section:
        return getattr(self, experiment, Section())

    def needs(self, experiments: Sequence[str]) -> Need:
        if self.has_own and any(declared()[name].names.selects for name in experiments):
            return Need.FEATURES
        return max((declared()[name].needs(self.section(name)) for name in experiments), default=Need.MODEL)

    def widest_need(self, experiments: Sequence[str]) -> Need:
        """Return the need of these experiments together with the suite's own, so that `--only` moves no split."""
        return self.needs([*self.to_run(), *experiments])

    @property
    def claim_settings(self) -> ClaimSettings:
        return cast(ClaimSettings, self.section(CLAIMS_EXPERIMENT))

    def to_run(self, only: Sequence[str] = ()) -> list[str]:
        """Return the suite's experiments, or `only` those, and each `always` one that needs no more than they do."""
        if problem := _unknown_experiment(only):
            raise InputError(f"--only: {problem}.")
        chosen = set(only or self.experiments)
        if CLAIMS_EXPERIMENT in chosen:
            if not self.claim_settings.only:
                raise InputError(
                    "claims is to be run, but claims.only names none. List the studies by name instead."
                )
            chosen.remove(CLAIMS_EXPERIMENT)
            chosen |= {STUDY_OF_CLAIM[claim] for claim in self.claim_settings.only}
        need = self.needs(list(chosen))
        return [
            name
            for name, experiment in declared().items()
            if name in chosen or (experiment.always and self.needs([name]) <= need)
        ]

    def reserving(self, experiments: Sequence[str]) -> list[str]:
        """Return the experiments whose test prompts stay out of the other splits.

        Every built-in one counts, whether it runs or not, so that the list of experiments changes no figure.
        """
        listed = {*self.experiments, *experiments}
        learns = self.tune.enabled or self.widest_need(experiments) > Need.MODEL
        return [name for name in declared() if name in listed or (learns and is_built_in(name))]


@cache
def schema() -> type[Suite]:
    """`Suite` with a section for each installed experiment that has settings."""
    sections: dict[str, Any] = {
        name: (experiment.settings, experiment.settings())
        for name, experiment in declared().items()
        if experiment.settings.model_fields
    }
    return create_model("Suite", __base__=Suite, **sections)


def _unpickled(fields: dict[str, Any]) -> Suite:
    return schema().model_construct(**fields)


def subsection(model: type[BaseModel], key: object) -> type[BaseModel] | None:
    """The type of the section under `key`, if that key holds a section."""
    annotation = model.model_fields[key].annotation if key in model.model_fields else None
    options = (annotation, *get_args(annotation))
    return next((o for o in options if isinstance(o, type) and issubclass(o, BaseModel)), None)


def _keys(model: type[BaseModel], prefix: str = "") -> list[str]:
    """Every valid key, dotted."""
    dotted = []
    for key in model.model_fields:
        dotted.append(prefix + key)
        if inner := subsection(model, key):
            dotted += _keys(inner, f"{prefix}{key}.")
    return dotted


def parse_suite(settings: Mapping[str, Any], *, past: bool = False) -> Suite:
    """Upgrade and validate settings. A `past` run's may name methods, judges and metrics that are not installed."""
    try:
        upgraded = upgrade(settings)
    except ValueError as error:
        raise InputError(f"{error}.") from None
    try:
        return schema().model_validate(upgraded, context=PAST if past else None)
    except ValidationError as error:
        # A mistyped key also leaves the right one unset, and is the better thing to report.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        keys = _keys(schema())
        raise InputError("\n".join(dict.fromkeys(explain(problem, keys) for problem in problems))) from None


def stored_suite(settings: Mapping[str, Any]) -> Suite:
    """A past run's suite, less the experiments that are not installed."""
    chosen = settings.get("experiments", [])
    kept = {key: value for key, value in settings.items() if key in schema().model_fields}
    return parse_suite(kept | {"experiments": [name for name in chosen if name in declared()]}, past=True)
