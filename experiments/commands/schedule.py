"""The `schedule` command, which prints a scheduler's job that runs a suite daily."""

import os
import re
import sys
from collections.abc import Sequence
from datetime import time
from pathlib import Path
from shutil import which
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.settings import as_path
from refusal_bench.experiments.commands.common import Devices, Only, Overrides, SuiteName

if TYPE_CHECKING:
    from refusal_bench.experiments.suites.suite import Suite

_LOCATIONS = ("REFUSAL_BENCH_DATA", "HF_HUB_CACHE", "HF_DATASETS_CACHE")
_LOGINS = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
_SECRETS = (*_LOGINS, "MLFLOW_TRACKING_TOKEN", "DATABRICKS_HOST", "DATABRICKS_TOKEN", "HF_TOKEN")
_CRON_LENGTH = 1000


def _time(text: str) -> time:
    if not (match := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])", text)):
        raise InputError(f"--at {text}: write a time of day as HH:MM, such as 02:30.")
    return time(int(match[1]), int(match[2]))


def _program_path() -> str:
    path = which("refusal-bench", path=str(Path(sys.executable).parent)) or which("refusal-bench")
    if not path:
        raise InputError(
            "The refusal-bench program is neither beside Python nor on PATH. Install it with pip."
        )
    return str(Path(path).absolute())


def _environment() -> dict[str, str]:
    """Return the variables that locate the store, caches and data, since a scheduler does not inherit this shell's."""
    from huggingface_hub.constants import HF_HOME

    from refusal_bench.experiments.cache import cache_root
    from refusal_bench.tracking.address import environment

    folders = {"HF_HOME": HF_HOME, **{name: os.environ[name] for name in _LOCATIONS if os.environ.get(name)}}
    return {
        **environment(),
        "REFUSAL_BENCH_CACHE": str(cache_root()),
        **{name: str(as_path(str(folder)).absolute()) for name, folder in folders.items()},
    }


def _secrets(suites: Sequence["Suite"]) -> list[str]:
    judges = [judge for suite in suites for judge, _ in suite.judge.with_questions]
    login = re.match(r"(?!sqlite|file)[\w+]+://.*(@|password=)", os.environ.get("MLFLOW_TRACKING_URI", ""))
    names = [name for name in _SECRETS if os.environ.get(name) or (login and name in _LOGINS)]
    return list(dict.fromkeys([*names, *(judge.key_variable for judge in judges if judge.key_variable)]))


def schedule(
    suite: SuiteName,
    scheduler: Annotated[
        Literal["cron", "systemd", "slurm", "github"], typer.Option("--format", help="The scheduler.")
    ] = "cron",
    at: Annotated[str, typer.Option(metavar="HH:MM", help="The time of day; UTC for github.")] = "02:00",
    overrides: Overrides = None,
    only: Only = None,
    devices: Devices = 1,
) -> None:
    """Print a cron line, systemd timer, SLURM script or GitHub workflow that runs a suite daily."""
    from refusal_bench.experiments.preflight.cells import variants
    from refusal_bench.experiments.runs.schedules import FORMATS, Job
    from refusal_bench.experiments.suites.files import PRESETS, read_settings

    suites = [variant.suite for variant in variants(read_settings(suite, overrides or ()))]
    suites[0].to_run(only or ())
    command = [_program_path(), "run", suite if suite in PRESETS else str(Path(suite).absolute())]
    for flag, values in (("--set", overrides), ("--only", only)):
        command += [word for value in values or () for word in (flag, value)]
    if devices > 1:
        command += ["--devices", str(devices)]
    job = Job(suites[0].name, command, str(Path.cwd()), _environment(), _secrets(suites), _time(at))
    text = FORMATS[scheduler](job)
    typer.echo(text, nl=False)
    if job.secrets:
        where = "as secrets of the repository" if scheduler == "github" else "in the scheduler's environment"
        typer.echo(
            f"Note: no password or key is written out. Set {', '.join(job.secrets)} {where}.", err=True
        )
    if scheduler == "cron" and len(text.encode()) > _CRON_LENGTH:
        typer.echo(
            f"Note: many crons refuse a line of over {_CRON_LENGTH} bytes, as this is. Move settings into the "
            "suite file, or use --format systemd.",
            err=True,
        )
