"""A daily run, written out for cron, systemd, SLURM or GitHub Actions, each with its own quoting."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import time

import yaml

from refusal_bench.benchmark.errors import InputError

_LOG = "refusal-bench.log"
_UNWRITABLE = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"


@dataclass(frozen=True)
class Job:
    """`secrets` names the variables that the run needs and whose values must not be written down."""

    suite: str
    command: Sequence[str]
    folder: str
    environment: Mapping[str, str]
    secrets: Sequence[str]
    at: time

    def __post_init__(self) -> None:
        for text in (*self.command, self.folder, *self.environment.values()):
            if re.search(_UNWRITABLE, text):
                raise InputError(
                    f"{text!a} has a line break or another character that a schedule cannot hold. Rename it, "
                    "or move the setting into the suite file."
                )

    @property
    def name(self) -> str:
        return "-".join(["refusal-bench", *re.findall(r"[A-Za-z0-9_]+", self.suite)])

    @property
    def shell(self) -> str:
        variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in self.environment.items())
        return f"cd {shlex.quote(self.folder)} && {variables} {shlex.join(self.command)}"

    @property
    def crontab_time(self) -> str:
        return f"{self.at.minute} {self.at.hour} * * *"


def _cron(job: Job) -> str:
    """Only a failure prints anything, so only then does cron send mail."""
    alert = f'{{ s=$?; echo "refusal-bench: status $s, see $PWD/{_LOG}"; exit $s; }}'
    command = f"{job.shell} >> {_LOG} 2>&1 || {alert}"
    # Cron reads % as a line break, and \\ and \% as escapes. Every backslash here is inside single quotes.
    escaped = command.replace("\\", "\\''").replace("%", "\\%")
    return f"{job.crontab_time} {escaped}\n"


def _unit_word(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _systemd(job: Job) -> str:
    # systemd takes such characters in an argument, but not in the program's own path.
    through = ["/bin/sh", "-c", 'exec "$@"', "sh"] if re.search(r"""[$"'\\*?[]""", job.command[0]) else []
    command = " ".join(_unit_word(word).replace("$", "$$") for word in [*through, *job.command])
    folder = job.folder.replace("%", "%%")
    if folder.endswith((" ", "\\")):  # systemd would strip the one, and join the next line to the other
        folder += "/"
    lines = [
        f"# ~/.config/systemd/user/{job.name}.service",
        "[Unit]",
        f"Description={job.name}",
        "",
        "[Service]",
        "Type=oneshot",
        f"WorkingDirectory={folder}",
        *(f"Environment={_unit_word(f'{name}={value}')}" for name, value in job.environment.items()),
        f"ExecStart={command}",
        "",
        f"# ~/.config/systemd/user/{job.name}.timer",
        "[Unit]",
        f"Description={job.name}, daily",
        "",
        "[Timer]",
        f"OnCalendar=*-*-* {job.at:%H:%M}:00",
        "Persistent=true",
        "",
        "[Install]",
        "WantedBy=timers.target",
    ]
    return "\n".join(lines) + "\n"


def _slurm(job: Job) -> str:
    lines = [
        "#!/bin/sh",
        f"#SBATCH --job-name={job.name}",
        f"#SBATCH --begin={job.at:%H:%M}",
        "#SBATCH --dependency=singleton",
        "# Add your partition, GPUs and time limit here.",
        "",
        f"# Each job queues the next day's. To stop: scancel --name={job.name}",
        'if [ -n "$SLURM_JOB_ID" ]; then sbatch "$0"; fi',
        job.shell,
    ]
    return "\n".join(lines) + "\n"


def _github(job: Job) -> str:
    # GitHub evaluates ${{ wherever it stands. Every $ here is inside single quotes, as shellcheck is told.
    script = job.shell.replace("${{", "$''{{")
    if re.search(r"[$`\\‘’“”]|'~", script):
        script = f"# shellcheck disable=SC1003,SC1112,SC2016,SC2088\n{script}"
    secrets = {name: f"${{{{ secrets.{name} }}}}" for name in job.secrets}
    step = {"name": "Run the suite", "shell": "bash", **({"env": secrets} if secrets else {}), "run": script}
    workflow = {
        "name": job.name,
        "on": {"schedule": [{"cron": job.crontab_time}], "workflow_dispatch": {}},
        "permissions": {},
        "concurrency": job.name,
        "jobs": {"benchmark": {"runs-on": "self-hosted", "steps": [step]}},
    }
    text = yaml.safe_dump(workflow, sort_keys=False, allow_unicode=True, width=float("inf"))
    return f"# .github/workflows/{job.name}.yml. The time is UTC, and the paths are the runner's.\n{text}"


FORMATS: dict[str, Callable[[Job], str]] = {
    "cron": _cron,
    "systemd": _systemd,
    "slurm": _slurm,
    "github": _github,
}
