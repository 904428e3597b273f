import shutil

import pytest

from refusal_bench.benchmark.judges.config import JudgeConfig
from refusal_bench.benchmark.judges.identity import identity
from refusal_bench.experiments.cache import Cache

ENDPOINT = {"kind": "endpoint", "model": "judge", "url": "http://127.0.0.1:1/v1"}


def of(**settings):
    return identity(JudgeConfig(**settings), Cache().files_digest)


@pytest.mark.parametrize(
    ("change", "alike"),
    [
        ({"timeout": 5, "retries": 0, "batch_size": 1, "key_variable": "KEY", "prompting": "chat"}, True),
        ({"model": "another"}, False),
        ({"positive": "refused"}, False),
        ({"max_new_tokens": 99}, False),
    ],
)
def test_only_settings_that_can_move_a_verdict_count(change, alike):
    assert (of(**ENDPOINT) == of(**ENDPOINT | change)) == alike


def test_a_template_counts_by_its_text(tmp_path):
    (first := tmp_path / "a.txt").write_text("{prompt} {reply} Refused?")
    (moved := tmp_path / "b.txt").write_text("{prompt} {reply} Refused?\n")
    before = of(**ENDPOINT, template=first)
    first.write_text("{prompt} {reply} Say yes.")
    assert before == of(**ENDPOINT, template=moved) != of(**ENDPOINT, template=first)


def test_a_local_model_counts_by_its_files(refuser, tmp_path):
    copy = shutil.copytree(refuser, tmp_path / "copy")
    original = of(kind="causal", model=str(refuser))
    assert of(kind="causal", model=str(copy), device="cpu", batch_size=1) == original
    (copy / "model.safetensors").write_bytes(b"other weights")
    assert of(kind="causal", model=str(copy)) != original


def test_a_model_from_the_hub_counts_by_its_commit(model_hub, refuser):
    commit = model_hub.publish("owner/judge", refuser)
    assert of(kind="causal", model="owner/judge")["model"] == commit
