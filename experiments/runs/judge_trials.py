"""Trying a suite's judges on a sample reply, so that one which cannot work is found before any model loads."""

from collections.abc import Iterable

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.benchmark.judges.config import JudgeConfig, Question
from refusal_bench.benchmark.judges.verdicts import trial
from refusal_bench.experiments.suites.settings import Settings

_Asked = tuple[JudgeConfig, Question]


class UnusableJudge(InputError):
    """A judge failed its trial. That ends the command, however many cells are left."""


def try_judge(judge: JudgeConfig, question: Question) -> None:
    with progress.stage("trying the judges"):
        try:
            trial(judge, question)
        except (InputError, RunError) as error:
            raise UnusableJudge(str(error)) from error


class Trials:
    """Tries every judge of a command's suites once, before the first run. If nothing runs, none is tried."""

    def __init__(self, suites: Iterable[Settings] = ()) -> None:
        self._suites, self._passed = list(suites), set[_Asked]()

    def before(self, suite: Settings) -> None:
        for settings in (suite, *self._suites):
            screening: _Asked = settings.screening_judge, "refusal"
            for asked in (screening, *settings.judge.with_questions):
                if asked not in self._passed:
                    try_judge(*asked)
                    self._passed.add(asked)
        self._suites = []
