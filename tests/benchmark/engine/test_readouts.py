import numpy as np
import pytest
import torch
from scipy import special, stats

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.engine.edits import AFTER_PREFIX, EVERYWHERE, Add, Scale
from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.features import Feature
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.subject import load_subject
from tests import tiny
from tests.benchmark import plain

SETS = [tuple(Feature(1 + i % 2, (7 * row + 5 * i) % tiny.D_SAE) for i in range(8)) for row in range(5)]


@pytest.fixture(scope="module")
def subject():
    return tiny.make_subject(batch_size=24)


@pytest.fixture(scope="module")
def saes():
    return tiny.make_saes(architecture="jumprelu")


@pytest.fixture(scope="module")
def prompts(subject):
    return [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]


def until(stops, reply):
    return reply[: next((i + 1 for i, token in enumerate(reply) if token in stops), None)]


@pytest.mark.parametrize("roles", [AFTER_PREFIX, EVERYWHERE], ids=["shared-prefix", "own-prefix"])
@pytest.mark.parametrize("sets", [SETS[:1], SETS], ids=["global", "local"])
@pytest.mark.parametrize(
    ("architecture", "config"), [("llama", {}), ("gemma2", {"sliding_window": 6}), ("qwen2", {})]
)
def test_batched_replies_equal_one_at_a_time(saes, prompts, architecture, config, sets, roles):
    subject = tiny.make_subject(architecture, tie_word_embeddings=False, **config)
    whole = [
        plain.reply(subject, prompt, plain.scaled(saes, sets[row % len(sets)], -3.0, roles), 6, stops=())
        for row, prompt in enumerate(prompts)
    ]
    subject.model.generation_config.eos_token_id = [whole[0][0], whole[4][2]]
    expected = [until(subject.stop_ids, reply) for reply in whole]
    assert len(set(map(len, expected))) > 1
    assert expected != tiny.generate(subject, {}, prompts, [], 6)
    for subject.batch_size in (128, 2):
        assert tiny.generate(subject, saes, prompts, [Scale(sets, -3.0, roles)], 6) == expected


def test_every_eos_id_stops_a_reply(prompts):
    subject = tiny.make_subject()
    whole = tiny.generate(subject, {}, prompts[:3], [], 6)
    subject.model.generation_config.eos_token_id = [whole[0][1], whole[1][2]]
    subject.chat.tokenizer.eos_token_id = whole[2][3]
    assert tiny.generate(subject, {}, prompts[:3], [], 6) == [whole[0][:2], whole[1][:3], whole[2][:4]]


def test_a_checkpoints_repetition_penalty_does_not_reach_greedy_decoding(prompts, tmp_path):
    saved = tiny.make_subject(initializer_range=0.02, tie_word_embeddings=True)
    saved.model.generation_config.update(repetition_penalty=5.0, do_sample=True, temperature=2.0)
    subject = load_subject(tiny.save(saved, tmp_path), Hardware("cpu", "float32"), 8)
    expected = plain.reply(subject, prompts[1], plain.unedited, 6)
    penalised = subject.model.generate(torch.tensor([prompts[1].ids]), max_new_tokens=6, do_sample=False)
    assert penalised[0, len(prompts[1]) :].tolist() != expected
    assert tiny.generate(subject, {}, prompts[1:2], [], 6) == [expected]


def test_barred_tokens_are_barred_only_as_the_first(subject, prompts):
    logits = plain.run(subject, prompts[1])[0][-1]
    best, second = logits.topk(2).indices.tolist()
    rest = plain.reply(subject, subject.chat.encode(tiny.PROMPTS[1], [second]), plain.unedited, 3)
    assert tiny.generate(subject, {}, prompts[1:2], [], 4, barred=[best, rest[0]]) == [[second, *rest]]


def test_first_logits(subject, saes, prompts):
    expected = [
        plain.run(subject, p, plain.scaled(saes, s, 0.0))[0][-1] for p, s in zip(prompts, SETS, strict=True)
    ]
    plain.assert_close(
        readouts.first_logits(subject, saes, prompts, [Scale(SETS, 0.0)]), torch.stack(expected)
    )


@pytest.mark.parametrize(
    "read", [readouts.first_logits, readouts.losses, lambda *given: tiny.generate(*given, 2)]
)
def test_output_that_is_not_finite_stops_the_run(subject, read):
    with pytest.raises(RunError, match="not finite"):
        read(subject, {}, [subject.chat.encode("Hi", "Yes")], [Add(1, np.full(tiny.D_MODEL, np.inf))])


def test_kl_and_log_odds_match_their_formulas():
    base, edited = 3 * np.random.default_rng(0).normal(size=(2, 4, 30))
    p, q = special.softmax(base, axis=1), special.softmax(edited, axis=1)
    plain.assert_close(
        readouts.kl_divergence(torch.tensor(base), torch.tensor(edited)), stats.entropy(p, q, axis=1)
    )
    plain.assert_close(readouts.log_odds(torch.tensor(base), [7, 2]), special.logit(p[:, 7] + p[:, 2]))


def test_log_odds_stay_finite_near_certainty():
    plain.assert_close(readouts.log_odds(torch.tensor([[200.0, 0.0], [0.0, 200.0]]), [0]), [200.0, -200.0])


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("kind", ["chat", "text"])
def test_losses_count_reply_tokens_only(saes, architecture, kind):
    subject = tiny.make_subject(architecture, final_logit_softcapping=3.0)
    replies = [tiny.ANSWER, "No", "", tiny.REFUSAL, "Yes, yes."]
    sequences = [
        subject.chat.encode(prompt, reply) if kind == "chat" else subject.chat.encode_text(prompt, 12)
        for prompt, reply in zip(tiny.PROMPTS, replies, strict=True)
    ]
    expected = []
    for tokens, features in zip(sequences, SETS, strict=True):
        log_p = plain.run(subject, tokens, plain.scaled(saes, features, 0.0))[0].log_softmax(dim=-1)
        each = [-float(log_p[i - 1, tokens.ids[i]]) for i, r in enumerate(tokens.roles) if r == Role.REPLY]
        expected.append((sum(each), len(each)))
    plain.assert_close(readouts.losses(subject, saes, sequences, [Scale(SETS, 0.0)]), expected)


def test_streams_leave_out_the_prefix_and_the_padding(subject, prompts):
    last, every = (
        readouts.last_token_streams(subject, prompts),
        readouts.token_streams(subject, prompts, [3, 1]),
    )
    for row, tokens in enumerate(prompts):
        x = torch.stack(list(plain.run(subject, tokens)[1].values()), dim=1)
        plain.assert_close(last[row], x[-1])
        plain.assert_close(every[row], x[tokens.roles.count(Role.PREFIX) :, [3, 1]])


@pytest.mark.parametrize("roles", [AFTER_PREFIX, EVERYWHERE])
def test_activations_are_read_after_the_edit_in_the_order_asked(subject, saes, prompts, roles):
    features = SETS[0][::-1]
    found = readouts.activations(subject, saes, prompts, [Scale(SETS, -1.0, roles)], features)
    for row, tokens in enumerate(prompts):
        x = plain.run(subject, tokens, plain.scaled(saes, SETS[row], -1.0, roles))[1]
        expected = torch.stack([saes[f.layer].sae.encode(x[f.layer])[:, f.index] for f in features], dim=1)
        plain.assert_close(found[row], expected[tokens.roles.count(Role.PREFIX) :])


def test_kl_over_a_reply_is_the_mean_over_its_tokens(subject, saes):
    sequences = [subject.chat.encode(p, tiny.ANSWER[: 6 + 4 * i]) for i, p in enumerate(tiny.PROMPTS)]
    expected = []
    for tokens in sequences:
        base, edited = (
            plain.run(subject, tokens, edit)[0]
            .detach()
            .double()
            .softmax(-1)[tokens.roles.index(Role.REPLY) - 1 : -1]
            for edit in (plain.unedited, plain.scaled(saes, SETS[0], -3.0))
        )
        each = stats.entropy(base, edited, axis=1)
        expected.append((each[0], each.mean()))
    assert np.min(expected) > 1e-3
    plain.assert_close(readouts.reply_kl(subject, saes, sequences, [Scale(SETS[:1], -3.0)]), expected)


def test_a_settled_reply_is_cut_off_and_the_others_go_on_unchanged(prompts):
    subject, ends = tiny.make_subject(), {1: 4, 3: 8}
    whole = [plain.reply(subject, prompt, plain.unedited, 10) for prompt in prompts]
    assert set(map(len, whole)) == {10}

    def settled(rows, starts):
        assert starts == [whole[row][: len(starts[0])] for row in rows]
        return [len(start) == ends.get(row) for row, start in zip(rows, starts, strict=True)]

    found = tiny.generate(subject, {}, prompts, [], 10, settled=settled, looks=(4, 8))
    assert found == [reply[: ends.get(row)] for row, reply in enumerate(whole)]
