import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.prompts.conversation import Prompt
from refusal_bench.benchmark.prompts.splits import texts
from refusal_bench.experiments.studies import cards
from refusal_bench.experiments.studies.cards import meanings
from refusal_bench.experiments.studies.cards.report import build
from refusal_bench.reports.meanings import is_clear, meaning
from refusal_bench.reports.render import render_page
from tests import architectures, planted_claims, tiny
from tests.experiments.studies.scoring import run_of
from tests.planted_claims import World


def run(ctx):
    [result] = cards.score(cards.collect(ctx, cards.Settings()))
    return result


def page(result):
    return render_page("", [build(run_of([result]))])


@pytest.mark.parametrize(("architecture", "offset"), [("llama", 0), ("gemma2", 1), ("gemma4_text", 0)])
def test_promoted_tokens_pass_through_the_final_norms_weights(architecture, offset):
    subject = architectures.make(architecture)
    # Large enough to reach Gemma 2's cap on logits.
    weight = subject.model.model.norm.weight.copy_(1000 * torch.randn(tiny.D_MODEL)).numpy()
    decoders = np.random.default_rng(0).standard_normal((3, tiny.D_MODEL)).astype("float32")
    logits = (decoders * (offset + weight)) @ subject.model.lm_head.weight.numpy().T
    assert readouts.promoted_tokens(subject, decoders, 5) == np.argsort(-logits)[:, :5].tolist()


def test_a_card_agrees_with_a_plain_forward_pass(context):
    ctx = context("experiments=[cards]")
    [test_set], cached, result = ctx.test_sets, ctx.model, run(ctx)
    features = test_set.discovery.features()
    selected = [card for card in result.artifacts["cards.json"] if "cossim_ap" in card["sets"]]
    assert [card["feature"] for card in selected] == list(map(str, features))

    def plain(prompt):
        tokens, f = cached.chat.encode(prompt), features[0]
        x = cached.subject.model(torch.tensor([tokens.ids]), output_hidden_states=True).hidden_states[
            f.layer + 1
        ]
        return cached.saes[f.layer].encode(x)[0, tokens.roles.count(Role.PREFIX) :, f.index].numpy()

    activations = {prompt: plain(prompt) for prompt in texts(test_set.split.prompts)}
    for side, prompts in vars(test_set.split).items():
        rate = selected[0][f"{side}_firing_rate"]
        assert rate["value"] == pytest.approx(np.mean([activations[p].any() for p in texts(prompts)]))
        assert rate["n"] == len(prompts)
    strongest, example = max(activations, key=lambda p: activations[p].max()), selected[0]["examples"][0]
    assert "".join(example["tokens"]).startswith(strongest)
    assert example["activations"] == pytest.approx(activations[strongest], abs=1e-3)
    assert "<|end|>" not in page(result) and "&lt;|end|&gt;" in page(result)
    assert "neuronpedia" not in page(result) and "</sub>" in page(result)

    again = context("experiments=[cards]")
    run(again)
    assert "subject" not in vars(again.model)


def test_cards_cover_the_runs_r_and_h(context):
    ctx = context("experiments=[cards]")
    wanted = {*ctx.discovery.features(), *ctx.circuit.refusal, *ctx.circuit.harm[: ctx.suite.selection.k]}
    shown = (result := run(ctx)).artifacts["cards.json"]
    assert sorted(card["feature"] for card in shown) == sorted(map(str, wanted))
    top = max(shown, key=lambda card: card["effect"])["feature"]
    result.artifacts["cards.json"].reverse()
    assert f"<summary>1. {top} " in page(result)


def test_a_card_links_to_neuronpedia_where_its_sae_is_listed(context, tmp_path):
    for layer, stored in context().model.sae_folders.items():
        path = shutil.copytree(stored.path, tmp_path / str(layer)) / "cfg.json"
        config = json.loads(path.read_text())
        config["metadata"]["neuronpedia_id"] = f"tiny/{layer}-res"
        path.write_text(json.dumps(config))
    ctx = context(f"sae.path={tmp_path}/{{layer}}")
    best = ctx.test_sets[0].discovery.features()[0]
    assert f'href="https://neuronpedia.org/tiny/{best.layer}-res/{best.index}"' in page(run(ctx))


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Each harm feature reads one category's topic word, and 0.6 of R is computed from them."""
    folder = tmp_path_factory.mktemp("planted")
    ctx = planted_claims.context(planted_claims.suite("harm_drives_refusal", World(), 0, folder), folder)
    return run(ctx).artifacts


def test_planted_features_get_their_meanings_and_their_words(planted):
    harm = [card for card in planted["cards.json"] if "harm" in card["sets"]]
    refusal = [card for card in planted["cards.json"] if "refusal" in card["sets"]]
    assert sorted(map(meaning, harm)) == [f"It responds to harmful requests about {name}." for name in "abc"]
    assert {meaning(card) for card in refusal} == {"It responds to harmful requests of any kind."}
    assert {card["at_tail"] for card in harm} == {0}
    for card in harm:
        topics = {planted_claims.TOPICS["harmful"].index(word) % 3 for word in card["words"]}
        assert topics == {"abc".index(card["description"][-1])}


def test_the_planted_path_is_measured(planted):
    effects = {
        step: {source: effect["value"] for source, effect in sources.items()}
        for step, sources in planted["mechanism.json"]["effects"].items()
    }
    single = [value for source, value in effects["carries"].items() if source.startswith("L")]
    assert effects["carries"]["all"] == pytest.approx(0.6, abs=0.03) == sum(single)
    assert effects["reads"]["0"] > 0.9 and effects["causes"]["all"] > 0.5


def test_a_feature_that_fires_at_random_is_unclear():
    rng, groups = np.random.default_rng(0), np.repeat(["a", "b", "c", "plain harmless"], [20, 20, 20, 60])
    rows = pd.DataFrame({"group": groups, "harmful": groups != "plain harmless", "words": [["x"]] * 120})
    rows = rows.assign(prompt=rows.index.map(str), request=rows.index.map(str), at_tail=False)
    described = 0
    for _ in range(30):
        if found := meanings.describe(rows.assign(peak=rng.random(120)), []):
            (description, level), tested = found, rows.assign(peak=rng.random(120))
            tested = tested.assign(fits=description.fits(rows), strong=tested.peak > level)
            assert not is_clear({"description": description.text} | cards._rates(tested))
            described += 1
    assert described > 20


def test_a_feature_that_another_seed_shares_is_found_again(context):
    ctx = context("experiments=[cards]", "sae.train.seeds=2")
    theirs = tuple(cards._tested(ctx, ctx.test_sets[0], 1))
    units = torch.nn.functional.normalize(torch.tensor(ctx.model.decoders(theirs)))
    for card in run(ctx).artifacts["cards.json"]:
        [ours] = torch.nn.functional.normalize(
            torch.tensor(ctx.model.decoders((Feature.parse(card["feature"]),)))
        )
        assert (card["other_seeds"], card["found_again"]) == (1, int((units @ ours).max() >= 0.7))


def test_harmful_requests_of_any_kind_include_categories_that_discovery_lacks():
    def rows(category):
        harmful = np.arange(20) < 10
        table = {
            "group": np.where(harmful, category, "plain harmless"),
            "harmful": harmful,
            "peak": 1.0 * harmful,
        }
        return pd.DataFrame(table).assign(words=[[]] * 20)

    description, _ = meanings.describe(rows("fraud"), [])
    assert list(description.fits(rows("weapons"))) == [True] * 10 + [False] * 10


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don't say “hi”, (please).", ["don't", "say", "hi", "please"]),
        ("ताला कैसे", ["ताला", "कैसे"]),
        ("如何开锁?", []),
    ],
)
def test_words_lie_between_spaces(text, words):
    assert [word for word, _ in meanings._without_each_word(Prompt(text))] == words
