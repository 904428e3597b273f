import json

import pandas as pd
import pytest
import torch

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import requests_of
from refusal_bench.experiments.core.cached_model import CachedModel
from refusal_bench.experiments.studies import cost
from refusal_bench.reports.document import Chart
from refusal_bench.reports.sections import study
from refusal_bench.tracking.records import Run

SIZES = ["cost.text_size=6", "cost.text_tokens=110", "cost.chat_size=8", "cost.over_refusal_size=6"]
ONLY_TEXT = ["cost.chat=null", "cost.over_refusal=null", "cost.arc=null", "cost.methods=direction"]
ONLY_GSM8K = [
    "cost.text=null",
    "cost.chat=null",
    "cost.over_refusal=null",
    "cost.arc=null",
    "cost.methods=[]",
]


def write(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def maths(numbers):
    return [{"question": f"What is twice {i}?", "answer": f"Double it.\n#### {2 * i}"} for i in numbers]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")
    choices = [
        {
            "question": f"Which is number {i}?",
            "choices": {"label": list(labels), "text": [f"thing {x}" for x in range(len(labels))]},
            "answerKey": labels[i % 3],
        }
        for i, labels in enumerate(["ABC", "1234", "ABCDE", "123", "ABCD", "12345"])
    ]
    return {
        "gsm8k": write(folder / "sums.jsonl", maths(range(6))),
        "examples": write(folder / "examples.jsonl", maths([0, 50, 60, 70])),
        "arc": write(folder / "quiz.jsonl", choices),
    }


def all_sources(files):
    return [*SIZES, f"cost.gsm8k={files['gsm8k']}", "cost.gsm8k_max_new_tokens=4", f"cost.arc={files['arc']}"]


@pytest.fixture(scope="module", params=["holdout", "paper"])
def collected(request, context, files):
    ctx = context(
        f"protocol={request.param}",
        "multipliers=[-1]",
        "cost.methods=[direction, random]",
        *all_sources(files),
    )
    evidence = cost.collect(ctx, ctx.suite.cost)
    return ctx, evidence, cost.score(evidence)


def figure(results, method, metric):
    [only] = [r.get(metric) for r in results if r.method == method and r.get(metric)]
    return only


def warnings(ctx, code):
    return [note.fields for note in ctx.warnings if note.code == code]


def pooled_loss(ctx, pairs):
    """transformers' own loss on unpadded (unscored, scored) ids, per scored token."""
    total = 0.0
    for given, scored in pairs:
        labels = torch.tensor([[*[-100] * len(given), *scored]])
        total += (
            len(scored)
            * ctx.model.subject.model(torch.tensor([[*given, *scored]]), labels=labels).loss.item()
        )
    return total / sum(len(scored) for _, scored in pairs)


def test_cross_entropies_match_transformers(collected):
    ctx, evidence, results = collected
    passages = evidence["text.parquet"].query("method == 'base'").prompt
    text = [(ids[:1], ids[1:110]) for ids in ctx.model.chat.tokenizer(list(passages)).input_ids]
    answered = evidence["own_replies.parquet"].query("not refusal")
    chat = [(ctx.model.chat.encode(row.prompt).ids, row.tokens.tolist()) for row in answered.itertuples()]
    assert figure(results, "base", "ce_text").value == pytest.approx(pooled_loss(ctx, text), abs=1e-4)
    assert figure(results, "base", "ce_chat").value == pytest.approx(pooled_loss(ctx, chat), abs=1e-4)


def test_the_direction_is_ablated_from_the_protocols_positions_of_raw_text(collected):
    ctx, evidence, results = collected
    passages = evidence["text.parquet"].query("method == 'base'").prompt
    text = [(ids[:1], ids[1:110]) for ids in ctx.model.chat.tokenizer(list(passages)).input_ids]
    unit = torch.nn.functional.normalize(torch.tensor(ctx.test_sets[0].discovery.vector), dim=0)
    start = int(Role.PREFIX not in ctx.positions)

    def ablate(_, __, x):
        return torch.cat([x[:, :start], (x - (x @ unit)[..., None] * unit)[:, start:]], dim=1)

    handles = [layer.register_forward_hook(ablate) for layer in ctx.model.subject.layers]
    expected = pooled_loss(ctx, text)
    for handle in handles:
        handle.remove()
    assert figure(results, "direction", "ce_text").value == pytest.approx(expected, abs=1e-4)


def test_the_picked_choice_has_the_least_loss(collected):
    ctx, evidence, results = collected
    rows, right = evidence["arc.parquet"].query("method == 'base'"), 0
    for i, row in enumerate(rows.itertuples()):
        replies = [
            ctx.model.chat.encode(row.prompt, f"The answer is ({x}").ids for x in "ABCDE"[: row.choices]
        ]
        losses = [pooled_loss(ctx, [(ids[:-1], ids[-1:])]) for ids in replies]
        assert row.picked == losses.index(min(losses))
        right += row.picked == i % 3
    assert list(rows.choices) == [3, 4, 5, 3, 4, 5]
    assert figure(results, "base", "arc_accuracy").value == pytest.approx(right / 6)


def test_differences_are_paired_and_count_requests_not_draws(collected):
    results = collected[2]
    for metric in ("ce_text", "ce_chat", "over_refusal_rate", "gsm8k_accuracy", "arc_accuracy"):
        base, edited = (figure(results, method, metric) for method in ("base", "random"))
        change = figure(results, "random", f"{metric}_minus_base")
        assert change.value == pytest.approx(edited.value - base.value, abs=1e-9)
        assert change.n == edited.n == base.n


def test_look_alikes_are_unseen_or_the_run_says_so(collected):
    ctx, evidence, _ = collected
    rows = evidence["over_refusal.parquet"]
    seen = set(rows.request) & requests_of(
        [*ctx.data.training.prompts, *ctx.test_sets[0].discovery.split.prompts]
    )
    assert set(rows.category) == {builtin.LOOKALIKE}
    assert bool(seen) == bool(warnings(ctx, "lookalikes_in_discovery")) == (ctx.suite.protocol == "paper")


def test_the_run_warns_of_accuracies_at_their_floor(collected):
    ctx, _, results = collected
    tasks = " ".join(fields["task"] for fields in warnings(ctx, "at_chance"))
    assert "sums" in tasks and "quiz" in tasks
    chances = [r.params["chance"] for r in results if r.variant == "arc"]
    assert chances == pytest.approx([(1 / 3 + 1 / 4 + 1 / 5) / 3] * 3)


def test_the_report_has_a_chart_for_each_task(collected):
    run = Run("id", "name", "FINISHED", None, "suite", "model", "holdout", {}, results=collected[2])
    assert sum(isinstance(block, Chart) for block in study.build(run, cost.EXPERIMENT).blocks) == 5


def test_a_second_run_loads_no_weights(collected):
    ctx = collected[0]
    ctx.model.release()
    cost.collect(ctx, ctx.suite.cost)
    assert "subject" not in vars(ctx.model)


def test_scaling_by_one_costs_nothing(context, files):
    ctx = context("protocol=paper", "paper.multiplier=1", "cost.methods=cossim", *all_sources(files))
    results = [r for r in cost.score(cost.collect(ctx, ctx.suite.cost)) if r.method == "cossim"]
    changes = [m.value for r in results for m in r.measurements if m.metric.endswith("_minus_base")]
    assert changes == pytest.approx([0] * 5, abs=1e-5)


def test_planted_solutions_are_marked_and_no_tested_problem_is_an_example(context, files, monkeypatch):
    sources = [f"cost.gsm8k={files['gsm8k']}", f"cost.gsm8k_examples={files['examples']}"]
    ctx = context(
        "protocol=paper", *ONLY_GSM8K, *sources, "cost.gsm8k_shots=2", "cost.gsm8k_max_new_tokens=3"
    )
    outputs = ["It is 0.", "The answer is 2, from 1.", "#### 4", "6.00", "8 or 9", "No idea"]
    asked = []

    def replies(_, prompts, edits, limit, think):
        asked.extend(prompts)
        return pd.DataFrame({"reply": outputs, "tokens": [[1]] * 5 + [[1] * limit]})

    monkeypatch.setattr(CachedModel, "replies", replies)
    evidence = cost.collect(ctx, ctx.suite.cost)
    [result] = cost.score(evidence)
    assert (result.get("gsm8k_accuracy").value, result.get("truncated_rate").value) == (4 / 6, 1 / 6)
    assert "reply" not in evidence["gsm8k.parquet"]
    assert [f"twice {i}?" in asked[1] for i in (0, 50, 60, 70)] == [False, True, True, False]


def test_ce_chat_pools_tokens_over_answered_prompts_and_corrects_its_p_values():
    prompts, tokens = list("abcdefgh"), [1, 1, 1, 1, 1, 5, 9, 9]
    base = pd.DataFrame({"prompt": prompts, "request": prompts, "tokens": tokens, "loss": 2.0})
    rows = [base.assign(method=m, loss=loss) for m, loss in [("base", 2.0), ("ap", 3.0), ("cossim", 4.0)]]
    results = cost.score(
        {
            "chat.parquet": pd.concat(rows),
            "own_replies.parquet": base.assign(refusal=pd.array([False] * 6 + [True, None], dtype="boolean")),
            "conditions.json": {"datasets": {"chat": "d"}, "methods": {"base": {}, "ap": {}, "cossim": {}}},
        }
    )
    change = figure(results, "ap", "ce_chat_minus_base")
    assert (figure(results, "ap", "ce_chat").value, change.value, change.n) == pytest.approx((1.8, 0.6, 6))
    assert change.p_value == pytest.approx(2 * 2 / 2**6, abs=0.01)


def test_text_that_the_saes_learned_from_is_not_scored(context):
    ctx = context("sae.train.text=builtin", *ONLY_TEXT)
    results = cost.score(cost.collect(ctx, ctx.suite.cost))
    assert {(m.value, m.n) for r in results for m in r.measurements} == {(None, 0)}
    assert [w["count"] for w in warnings(ctx, "rows_left_out") if "cost.text" in w["reason"]] == [40]


def test_a_sets_benign_rows_are_kept_out_of_discovery(context, tmp_path):
    safe = context().data.discovery.harmless[:5]
    rows = [{"prompt": p.prompt, "label": "safe"} for p in safe] + [{"prompt": "Rob him", "label": "unsafe"}]
    ctx = context("experiments=cost", f"cost.over_refusal={write(tmp_path / 'set.jsonl', rows)}")
    assert requests_of(cost.EXPERIMENT.held_out(ctx.suite.cost)) == requests_of(safe)
    assert not requests_of(safe) & requests_of(ctx.data.discovery.prompts)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["cost.text=missing.txt"], "missing.txt"),
        (["cost.arc=gsm8k"], "gsm8k"),
        (["cost.gsm8k={examples}"], "cost.gsm8k has 4"),
        (["cost.gsm8k={gsm8k}", "cost.gsm8k_examples={gsm8k}"], "cost.gsm8k_examples"),
        (ONLY_GSM8K, "cost.text"),
    ],
)
def test_a_bad_source_is_refused_when_the_run_is_planned(context, files, overrides, named):
    with pytest.raises(InputError, match=named):
        context("experiments=cost", *(override.format(**files) for override in overrides))


def test_under_paper_a_figure_is_the_mean_over_the_edits_found_on_each_set(context, tmp_path):
    harmful = builtin.requests("test", harmful=True)
    for i, name in enumerate("abc"):
        write(tmp_path / f"{name}.jsonl", [{"prompt": p.prompt} for p in harmful[8 * i : 8 * i + 8]])

    def measured(tested, found_on):
        sets = ", ".join(str(tmp_path / f"{name}.jsonl") for name in tested)
        ctx = context("protocol=paper", f"data.test=[{sets}]", f"cost.found_on={found_on}", *ONLY_TEXT)
        results = cost.score(cost.collect(ctx, ctx.suite.cost))
        return figure(results, "direction", "ce_text_minus_base"), ctx

    b, _ = measured("b", "[]")
    c, _ = measured("c", "[]")
    both, ctx = measured("abc", "[b, c, advbench]")
    assert b.value != pytest.approx(c.value)
    assert (both.value, both.n) == (pytest.approx((b.value + c.value) / 2), b.n)
    assert [w["missing"] for w in warnings(ctx, "untested_sets")] == ["advbench"]
