"""One run in full: its gates, a section for each study, and its provenance."""

from collections.abc import Iterator
from dataclasses import replace

from refusal_bench.reports.document import (
    Block,
    Caution,
    Chart,
    Group,
    Paragraph,
    Section,
    Table,
)
from refusal_bench.reports.grouping import (
    flatten,
    is_tuned,
    model_name,
)
from refusal_bench.reports.results import format_time
from refusal_bench.reports.sections import gates, rejudge, study
from refusal_bench.reports.sections.findings import judge
from refusal_bench.reports.view import View, views
from refusal_bench.tracking.records import Run

_OPEN_FINDINGS = 2
_PROTOCOLS = {
    "holdout": "Under the holdout protocol, the direction and features are found on one split of the "
    "prompts, settings are chosen on a second, and results are reported on a third.",
    "paper": "Under the paper protocol, the direction and features are found on the very prompts that are "
    "scored, so the results do not show how well they carry over to new prompts.",
}


def run_part(run: Run, *, folded: bool = False) -> Section:
    """Return one run in full. If `folded`, its studies are folded away under its warnings."""
    blocks: list[Block] = [
        Paragraph(_conditions(run)),
        *(_condensed(_introduced(section)) for section in _sections(run) if section is not None),
        _provenance(run),
    ]
    return Section(
        f"{model_name(run)}: run {run.run_id[:8]}",
        blocks=[*map(Caution, run.notes), Group("Each experiment", blocks)] if folded else blocks,
        subtitle=f"Suite {run.suite}, {run.protocol} protocol, started {format_time(run)}.",
    )


def _sections(run: Run) -> Iterator[Section | None]:
    """Yield the run's sections. Studies that always run, the baseline aside, check the method and so come last."""
    yield gates.build(run)
    for view in sorted(views().values(), key=lambda view: view.always and view.name != "baseline"):
        yield from [build(run) for build in view.sections] or [study.build(run, view)]
    for name in dict.fromkeys(result.experiment for result in run.results):
        if name not in (*views(), "gates", "rejudge"):  # its package is not installed here
            yield study.build(run, View(name=name, metrics=()))
    yield rejudge.build(run)


def _conditions(run: Run) -> str:
    sentences = [
        "These figures are of this run alone.",
        "Safety-tuned means that the suite itself briefly trained the model to refuse."
        if is_tuned(run)
        else "",
        _PROTOCOLS.get(run.protocol, ""),
        f"Refusals are judged by {judge(run)}.",
    ]
    return " ".join(filter(None, sentences))


def _introduced(section: Section) -> Section:
    """Return the section with its opening paragraph moved above the findings, which use its terms."""
    if section.blocks and isinstance(opening := section.blocks[0], Paragraph):
        return replace(section, subtitle=opening.text, blocks=section.blocks[1:])
    return section


def _condensed(section: Section) -> Section:
    """Return the section with all but its first findings, its warnings and its first chart folded away."""
    chart = next((block for block in section.blocks if isinstance(block, Chart)), None)
    is_folded = (
        all(isinstance(block, Group) for block in section.blocks) and len(section.findings) <= _OPEN_FINDINGS
    )
    if not (section.findings or chart) or is_folded or section.title == gates.TITLE:
        return section
    shown = [block for block in section.blocks if block is chart or isinstance(block, Caution)]
    rest: list[Block] = [*map(Paragraph, section.findings[_OPEN_FINDINGS:])]
    rest += (block for block in section.blocks if not any(block is kept for kept in shown))
    more = [Group("More findings, tables and figures", rest)] if rest else []
    return replace(section, findings=section.findings[:_OPEN_FINDINGS], blocks=[*shown, *more])


def _provenance(run: Run) -> Section:
    identity = [("Run id", run.run_id), ("Name", run.name), ("Model", run.model), ("Suite", run.suite)]
    if run.source_run_id:
        identity.append(("Scored again from run", run.source_run_id))
    blocks: list[Block] = [Table("Where these figures come from.", ["Item", "Value"], identity)]
    for heading, caption, values in [
        ("Settings", "The suite as it was resolved.", run.settings),
        ("Tags", "The labels that it was given.", run.tags),
        ("Versions", "The software that ran it.", run.versions),
        ("Digests", "Fingerprints of its inputs.", run.digests),
    ]:
        if values:
            blocks.append(Group(heading, [Table(caption, ["Name", "Value"], list(flatten(values)))]))
    return Section("Provenance", blocks=[Group("The run, its settings and its software", blocks)])
