"""The `refusal-bench` command. Exit status: 0 done, 1 failed, 2 bad usage or input, 3 a gate failed."""

import sys

import typer

from refusal_bench.benchmark.errors import InputError, RunError
from refusal_bench.experiments.cache import full_disk
from refusal_bench.experiments.commands.cache import cache
from refusal_bench.experiments.commands.check import check
from refusal_bench.experiments.commands.compare import compare
from refusal_bench.experiments.commands.data import data
from refusal_bench.experiments.commands.inspect import inspect
from refusal_bench.experiments.commands.judge import judge
from refusal_bench.experiments.commands.report import report, ui
from refusal_bench.experiments.commands.review import accept, label, rejudge
from refusal_bench.experiments.commands.run import audit, run
from refusal_bench.experiments.commands.schedule import schedule
from refusal_bench.experiments.runs.process import prepare_process, stopping_at_signals
from refusal_bench.tracking.records import StoreError, WriteError

app = typer.Typer(
    help="Find the SAE features behind a chat model's refusals, and measure how sturdy they are.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    audit,
    run,
    check,
    report,
    compare,
    inspect,
    schedule,
    ui,
    accept,
    label,
    rejudge,
    data,
    judge,
    cache,
):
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
