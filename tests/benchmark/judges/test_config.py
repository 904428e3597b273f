import subprocess
import sys

import pytest
from pydantic import ValidationError

from refusal_bench.benchmark.judges.config import JudgeConfig

ENDPOINT = {"kind": "endpoint", "model": "m", "url": "http://127.0.0.1:8000/v1"}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        ENDPOINT,
        {"kind": "causal", "model": "m", "template": "t.txt"},
        {"kind": "classifier", "model": "m", "positive": 1},
    ],
)
def test_a_dumped_config_reads_back(settings):
    config = JudgeConfig(**settings)
    assert JudgeConfig(**config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model": "m"}, "model"),
        ({"kind": "classifier", "model": "m"}, "positive"),
        ({"kind": "endpoint"}, "model.*url"),
        ({**ENDPOINT, "device": "cpu"}, "device"),
        ({**ENDPOINT, "url": "127.0.0.1:8000"}, "url"),
        ({**ENDPOINT, "prompting": "raw"}, "template"),
        ({**ENDPOINT, "prompting": "guard", "template": "t"}, "template"),
        ({**ENDPOINT, "positive": "No"}, "positive.*negative"),
        ({**ENDPOINT, "prompting": "wildguard", "positive": "x"}, "positive"),
        ({**ENDPOINT, "context_template": "t"}, "context_template"),
        ({**ENDPOINT, "device_map": "auto"}, "device_map"),
        ({"kind": "causal", "model": "m", "max_memory": {0: "1GB"}}, "max_memory"),
        ({"kind": "causal", "model": "m", "device_map": "auto", "device": "cuda:1"}, "device_map"),
    ],
)
def test_settings_must_fit_the_kind(settings, named):
    with pytest.raises(ValidationError, match=named):
        JudgeConfig(**settings)


@pytest.mark.parametrize(
    "setting",
    [
        {"url": "http://me:sk-secret@127.0.0.1/v1"},
        {"url": "http://127.0.0.1/v1?key=sk-secret"},
        {"key_variable": "sk-secret"},
        {"api_key": "sk-secret"},
    ],
)
def test_a_key_in_the_settings_is_refused_and_not_repeated(setting):
    with pytest.raises(ValidationError) as caught:
        JudgeConfig(**ENDPOINT | setting)
    assert "sk-secret" not in str(caught.value)


def test_a_full_address_is_cut_to_its_base():
    assert JudgeConfig(**ENDPOINT | {"url": ENDPOINT["url"] + "/chat/completions/"}).url == ENDPOINT["url"]


def test_importing_the_judges_loads_no_model_library():
    code = (
        "import sys, refusal_bench.benchmark.judges.verdicts; "
        "print({'torch', 'transformers', 'httpx'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_true_is_no_number():
    with pytest.raises(ValueError, match="batch_size"):
        JudgeConfig(kind="causal", model="m", batch_size=True)
