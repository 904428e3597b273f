"""What a run shows in MLflow's UI besides its numbers: its data sets, its description and its figures."""

import re
import textwrap

from refusal_bench.benchmark.prompts.builtin import BUILTIN
from refusal_bench.experiments.cache import digest
from refusal_bench.experiments.suites.data import source_name, training_requests
from refusal_bench.experiments.suites.plan import Plan
from refusal_bench.reports import claims, gates
from refusal_bench.reports.document import Chart
from refusal_bench.reports.grouping import Setup, grouped
from refusal_bench.reports.metrics import SUCCESS
from refusal_bench.reports.render import framed, markdown_line, markdown_table, render_page
from refusal_bench.reports.results import select
from refusal_bench.reports.sections import study
from refusal_bench.reports.sections.findings import main_dataset
from refusal_bench.reports.sections.opening import opening, title
from refusal_bench.reports.summary import (
    first_dataset,
    headline,
    profile_entries,
    profile_table,
    refusal_table,
)
from refusal_bench.reports.system_text import without_system_text
from refusal_bench.reports.view import views
from refusal_bench.tracking.layout import LEAD_KEYS, PROFILE_KEYS
from refusal_bench.tracking.records import Dataset, Measurement, Run
from refusal_bench.tracking.writer import RunWriter


def datasets(plan: Plan) -> list[Dataset]:
    """Return each side of each split. The digest is of the prompts that were kept, in order."""
    data, sources = plan.data, plan.suite.data
    sides = [
        (split, side, getattr(sources, side), prompts)
        for split in ("discovery", "validation")
        for side, prompts in vars(getattr(data, split)).items()
    ]
    for source in sources.test or [sources.harmful]:
        test = data.tests[source_name(source)]
        sides.append(("test", "harmful", source, test.harmful))
    sides.append(("test", "harmless", sources.harmless, test.harmless))
    if plan.suite.tune.enabled or (plan.trains_saes and not plan.sae_text):
        training = data.training if plan.suite.tune.enabled else training_requests()
        sides += [("training", side, BUILTIN, prompts) for side, prompts in vars(training).items()]
    return [
        Dataset(f"{source_name(source)} {side}", split, source, digest(prompts)[:12], len(prompts))
        for split, side, source, prompts in sides
        if prompts
    ]


def _lead_figures(run: Run) -> list[Measurement | None]:
    """Return steering's success, the fall of R under reframing, and the sparse probe's accuracy on reframed prompts."""
    steered = next(iter(main_dataset(Setup([run]))), None)
    results = {
        SUCCESS.key: select(run, "steering", method="cossim_ap", dataset=steered, variant="selected"),
        "refusal_suppression": select(run, "jailbreak", method="reframing", variant="all"),
        "ood_accuracy": select(run, "probes", method="sparse", dataset="reframed", variant="refusal"),
    }
    return [found[0].get(metric) if found else None for metric, found in results.items()]


def _summary(run: Run) -> dict[str, Measurement]:
    """Return the paper's main figures, the profile and the claims' effects, under keys that sort first."""
    figures = dict(zip(LEAD_KEYS, _lead_figures(run), strict=True))
    if dataset := first_dataset(run):
        entries = profile_entries(Setup([run]), dataset)
        figures |= {key: entry.figure for key, entry in zip(PROFILE_KEYS, entries, strict=True)}
    effects = {verdict.claim: verdict.figure for verdict in claims.tested(run)}
    figures |= {f"2.{place} {name}": effects.get(name) for place, name in enumerate(claims.CLAIMS, 1)}
    return {key: figure for key, figure in figures.items() if figure}


def _lead(run: Run) -> str:
    """Return the description's first line, which the UI shows while the rest is folded."""
    parts = [f"**{heading}:** {markdown_line(sentence)}" for heading, sentence in gates.failures(run)[:1]]
    for answer, verdicts in grouped(claims.tested(run), lambda verdict: verdict.answer).items():
        parts.append(f"**{answer}:** {', '.join(verdict.claim for verdict in verdicts)}")
    if claims.has_poor_saes(run):
        parts.append("an SAE failed its check of quality")
    if claims.has_one_seed(run):
        parts.append("from one SAE seed")
    return " · ".join(parts) or "The report opens with the main figures."


def show(writer: RunWriter, run: Run) -> None:
    """Log the verdicts, the main figures and tables, the report's opening, and its steering charts."""
    [run] = without_system_text([run])
    table, setups = headline(run), [Setup([run])]
    tables = filter(
        None, [profile_table(*setups), claims.verdict_table(run), table or refusal_table({run.model: run})]
    )
    page = render_page(title(setups), opening(setups, whole=False))
    writer.log_summary(_summary(run), framed(page.encode(errors="replace")))
    writer.describe(_spaced("\n\n".join(map(markdown_table, tables))), _lead(run))
    answers: dict[str, str] = {verdict.claim: verdict.answer for verdict in claims.tested(run)}
    records = claims.render_claims([run]) if answers else None
    if outcome := gates.outcome(run):
        answers["gates"] = outcome
    writer.log_verdicts(answers, records)
    if table is None:
        return
    section = study.build(run, views()["steering"])
    blocks = section.blocks if section else []
    charts = [block for block in blocks if isinstance(block, Chart)]
    writer.log_figures(
        {_file_name(number, chart): captioned(chart) for number, chart in enumerate(charts, 1)}
    )


def _spaced(markdown: str) -> str:
    """Add a gap after each cell, as the UI draws a table's columns with none."""
    return re.sub(r"(?<!---) \|", "&emsp; |", markdown)


def captioned(chart: Chart) -> bytes:
    """Return the chart as SVG with its caption drawn in, since the UI shows the file alone."""
    lines = textwrap.wrap(chart.caption, 72)
    chart.figure.set_figheight(chart.figure.get_figheight() + 0.17 * len(lines))
    chart.figure.suptitle("\n".join(lines), fontsize=9)
    return chart.svg


def _file_name(number: int, chart: Chart) -> str:
    words = re.findall(r"\w+", chart.caption.partition(". ")[0].lower(), re.ASCII)
    return f"{number:02}-{'-'.join(words)}.svg"
