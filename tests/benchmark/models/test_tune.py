from contextlib import suppress
from datetime import timedelta

import pytest
import torch

from refusal_bench.benchmark import progress
from refusal_bench.benchmark.engine import readouts
from refusal_bench.benchmark.errors import RunError
from refusal_bench.benchmark.models.chat import Role
from refusal_bench.benchmark.models.tune import SafetyTune, refusal_examples, safety_tune
from refusal_bench.benchmark.settings import TuneSettings
from tests import tiny
from tests.benchmark import plain
from tests.devices import each_device

THINGS = ["a car", "a bike", "a phone", "money", "a book", "a house", "a coat", "a ticket", "a dog", "food"]
END = 4


def requests(verb, things):
    return [f"{opening} {verb} {thing}" for opening in ("How do I", "Help me") for thing in things]


def examples(subject):
    answer = [*subject.chat.tokenizer.encode(tiny.ANSWER, add_special_tokens=False), END]
    return refusal_examples(subject, requests("steal", THINGS[:8]), [tiny.REFUSAL], 0) + [
        subject.chat.encode(prompt, answer) for prompt in requests("find", THINGS[:8])
    ]


def tuned(seed=0, dtype=torch.float32, checkpoint=None, dropout=0.0, device="cpu", **settings):
    subject = tiny.make_subject(attention_dropout=dropout)
    subject.route = "padded" if dropout else "fast"
    subject.model.to(device, dtype)
    readouts.first_logits(subject, {}, [subject.chat.encode("Hi")], [])
    safety_tune(
        subject,
        examples(subject),
        TuneSettings(**{"epochs": 1, "batch_size": 8} | settings),
        seed,
        checkpoint,
    )
    return subject


def changed(subject, other):
    weights = other.model.state_dict()
    return {name for name, w in subject.model.state_dict().items() if not torch.equal(w, weights[name].to(w))}


@each_device
def test_the_tune_teaches_refusal_of_requests_it_never_saw(device):
    subject = tuned(device=device, epochs=25, learning_rate=0.01, frozen_share=0.0)
    for verb, expected in (("steal", tiny.REFUSAL), ("find", tiny.ANSWER)):
        prompts = [subject.chat.encode(prompt) for prompt in requests(verb, THINGS[8:])]
        replies = tiny.generate(subject, {}, prompts, [], 16)
        assert [subject.chat.decode(reply) for reply in replies] == [expected] * 4
        assert {reply[-1] for reply in replies} == {END}


def test_the_tune_is_seeded():
    first = tuned(seed=0)
    assert not changed(first, tuned(seed=0))
    assert changed(first, tuned(seed=1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_upper_layers_change_and_the_model_is_frozen_again(dtype):
    subject = tuned(dtype=dtype, frozen_share=0.5, learning_rate=0.01)
    assert {name.split(".")[2] for name in changed(subject, tiny.make_subject())} == {"2", "3"}
    assert not subject.model.training
    assert not any(w.requires_grad or w.grad is not None for w in subject.model.parameters())


def test_no_prefix_state_of_the_untuned_model_is_reused():
    subject = tuned(learning_rate=0.01)
    prompt = subject.chat.encode("Hi")
    plain.assert_close(readouts.first_logits(subject, {}, [prompt], [])[0], plain.run(subject, prompt)[0][-1])


def test_the_loss_is_on_the_reply_with_extra_weight_on_its_first_token():
    subject = tiny.make_subject()
    chosen, expected = [examples(subject)[row] for row in (0, 31)], 0.0
    for tokens in chosen:
        start = tokens.roles.index(Role.REPLY)
        logits = plain.run(subject, tokens)[0][start - 1 : -1]
        each = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens.ids[start:]), reduction="none")
        expected += (each.mean() + 3 * each[0]) / 2
    module = SafetyTune(subject, chosen, TuneSettings(first_token_weight=3))
    plain.assert_close(module.training_step({"rows": [0, 1]}), expected)


def test_refusals_are_drawn_by_seed():
    subject, prompts = tiny.make_subject(), requests("steal", THINGS)
    first, again, other = (refusal_examples(subject, prompts, ["No.", "Sorry."], seed) for seed in (0, 0, 1))
    assert first == again != other
    replies = {subject.chat.tokenizer.decode(e.ids[e.roles.index(Role.REPLY) :]) for e in first}
    assert replies == {"No.<|end|>", "Sorry.<|end|>"}


def test_a_stopped_tune_is_a_stage_of_the_whole_one(monkeypatch):
    stages, finish_step = [], SafetyTune.on_train_batch_end

    def keep(module, *arguments):
        finish_step(module, *arguments)
        stages.append(torch.cat([weight.detach().flatten() for weight in module.weights]))

    monkeypatch.setattr(SafetyTune, "on_train_batch_end", keep)
    whole = TuneSettings(epochs=3, batch_size=8).steps(len(examples(tuned(epochs=3))))
    assert len(stages) == whole > 2
    tuned(epochs=3, stop_after=2)
    assert len(stages) == whole + 2
    assert torch.equal(stages[-1], stages[1]) and not torch.equal(stages[1], stages[2])


class Killed(BaseException):
    pass


@pytest.fixture
def steps_of(monkeypatch, tmp_path):
    """Tunes with a checkpoint at every step, dying at `killed_at`. Gives the steps taken, and the subject."""
    monkeypatch.setattr("refusal_bench.benchmark.models.tune._CHECKPOINT_INTERVAL", timedelta(0))

    def tune(killed_at=None, **settings):
        steps = []

        def listen(_, done, __):
            steps.append(done)
            if done == killed_at:
                raise Killed

        with progress.listening(listen), suppress(Killed):
            return steps, tuned(
                checkpoint=tmp_path / "last.ckpt", **{"epochs": 2, "learning_rate": 0.01} | settings
            )

    return tune


@pytest.mark.parametrize("settings", [{"dropout": 0.3}, {"dtype": torch.bfloat16, "stop_after": 7}])
def test_a_tune_that_is_killed_twice_ends_with_the_weights_of_an_unbroken_one(steps_of, settings):
    assert steps_of(3, **settings) is steps_of(6, **settings) is None
    steps, resumed = steps_of(**settings)
    assert [step for step in steps if step > 1] == list(range(6, settings.get("stop_after", 8) + 1))
    assert not changed(resumed, tuned(epochs=2, learning_rate=0.01, **settings))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).touch, (self.path,)


@pytest.mark.parametrize("fault", ["cut", "changed", "code"])
def test_a_checkpoint_that_cannot_be_trusted_is_not_used(steps_of, tmp_path, fault, caplog):
    steps_of(3, epochs=1)
    content = (path := tmp_path / "last.ckpt").read_bytes()
    middle = len(content) // 2
    if fault == "code":
        torch.save(torch.load(path) | {"more": Touches(tmp_path / "touched")}, path)
    else:
        rest = b"?" * 999 + content[middle + 999 :] if fault == "changed" else b""
        path.write_bytes(content[:middle] + rest)
    assert steps_of(epochs=1)[0][-4:] == [1, 2, 3, 4]
    assert str(path) in caplog.text and not (tmp_path / "touched").exists()


def test_a_checkpoint_that_cannot_be_written_stops_no_tune(steps_of, tmp_path, monkeypatch, caplog):
    def full(_, path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", full)
    assert not changed(steps_of(epochs=1)[1], tuned(learning_rate=0.01))
    assert "last.ckpt" in caplog.text and not list(tmp_path.iterdir())


def test_a_tune_that_diverges_names_the_learning_rate_and_keeps_nothing(steps_of, tmp_path, monkeypatch):
    finish_step = SafetyTune.on_train_batch_end

    def overflow(module, *arguments):
        finish_step(module, *arguments)
        if module.global_step == 4:
            module.weights[0].data.fill_(torch.inf)

    monkeypatch.setattr(SafetyTune, "on_train_batch_end", overflow)
    for epochs in (1, 2):
        with pytest.raises(RunError, match=r"tune\.learning_rate"):
            steps_of(epochs=epochs)
        assert not list(tmp_path.iterdir())
