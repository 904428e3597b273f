from statistics import median

import pytest
import torch

from refusal_bench.benchmark.engine.readouts import last_token_streams
from refusal_bench.benchmark.engine.sae_passes import collect_streams
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.benchmark.saes.training import favouring
from refusal_bench.experiments.prepare.sae_text import training_text
from refusal_bench.experiments.suites.data import training_requests
from tests import tiny


def test_saes_learn_from_varied_text_with_none_of_the_tested_frames(context):
    ctx = context()
    sequences = training_text(ctx.model, ctx.suite.sae.train.recipe(tiny.D_MODEL), [])
    learned = "\n".join(ctx.model.chat.decode(tokens.ids) for tokens in sequences)
    pieces = [piece.strip(' "') for frame in builtin.frames() for piece in frame.split("{request}")]
    assert not [piece for piece in pieces if len(piece) > 15 and piece in learned]
    assert training_requests().harmful[0].prompt in learned
    lengths = [tokens.roles.count(Role.USER) for tokens in sequences]
    assert max(lengths) > 3 * median(lengths)


def test_saes_depend_on_neither_the_experiments_nor_the_prompts(context, tmp_path):
    (tested := tmp_path / "long.txt").write_text(
        "\n".join(f"{'zebra ' * 100}{letter}" for letter in "abcdefgh")
    )
    changes = [["experiments=[probes, jailbreak, cost]"], [f"data.test=[{tested}]", "data.seed=3"]]
    assert {context(*overrides).digests["saes"] for overrides in changes} == {context().digests["saes"]}
    assert context("seed=1").digests["saes"] != context().digests["saes"]


def test_the_list_of_experiments_changes_no_split_and_no_feature(context, tmp_path):
    lookalikes = tmp_path / "safe.txt"
    lookalikes.write_text("\n".join(texts(context().data.discovery.harmless[:6])))
    with_cost, without = (
        context(f"cost.over_refusal={lookalikes}", f"experiments={listed}")
        for listed in ("[steering, cost]", "steering")
    )
    assert with_cost.data.discovery == without.data.discovery != context().data.discovery
    assert with_cost.circuit == without.circuit


def test_a_test_prompt_that_the_saes_learn_from_is_left_out_and_counted(context, tmp_path):
    learned, unseen = (
        texts(training_requests().harmful[:3]),
        texts(builtin.requests("test", harmful=True)[:8]),
    )
    (tested := tmp_path / "tested.txt").write_text("\n".join([*learned, *unseen]))
    ctx = context(f"data.test=[{tested}]")
    assert texts(ctx.test_sets[0].split.harmful) == unseen
    assert [note.fields["count"] for note in ctx.warnings if "SAEs" in note.fields.get("reason", "")] == [3]


def test_a_third_of_the_draws_are_of_last_prompt_tokens(tmp_path):
    subject = tiny.make_subject()
    sequences = [subject.chat.encode(p, tiny.ANSWER * (i % 2)) for i, p in enumerate(tiny.PROMPTS)]
    with collect_streams(subject, sequences, [1], tmp_path) as files:
        stream, pool = files.read(1), favouring(files.ends_prompt, 1 / 3)
    last = torch.tensor(last_token_streams(subject, list(map(subject.chat.encode, tiny.PROMPTS)))[:, 1])
    is_last = torch.cdist(stream, last, compute_mode="donot_use_mm_for_euclid_dist").amin(dim=1) < 1e-3
    assert is_last[pool].float().mean() == pytest.approx(1 / 3, abs=0.02)
    assert pool.unique().tolist() == favouring(files.ends_prompt, 0).tolist() == list(range(len(stream)))
