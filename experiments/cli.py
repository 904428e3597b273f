"""The `refusal-bench` command. Exit status: 0 done, 1 failed, 2 bad usage or input, 3 a regression."""

import sys

import typer

from benchmark.errors import InputError, RunError
from experiments.commands.cache import cache
from experiments.commands.check import check
from experiments.commands.compare import compare
from experiments.commands.data import data
from experiments.commands.inspect import inspect
from experiments.commands.judge import judge
from experiments.commands.report import report
from experiments.commands.run import rejudge, run
from experiments.commands.schedule import schedule
from experiments.commands.ui import ui
from experiments.disk import full_disk
from experiments.process import prepare_process, stopping_at_signals
from tracking.records import StoreError, WriteError

app = typer.Typer(
    help="Find the SAE features behind a chat model's refusals, and measure how sturdy they are.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (run, check, report, compare, inspect, schedule, ui, rejudge, data, judge, cache):
    app.command()(command)


def main() -> None:
    prepare_process()
    try:
        with stopping_at_signals():
            app()
    except (InputError, StoreError, RunError) as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(1 if isinstance(error, RunError | WriteError) else 2)
    except Exception as error:
        if not (message := full_disk(error)):
            raise
        typer.echo(f"Error: {message}", err=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
