import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from refusal_bench.benchmark.devices.hardware import Speed, batch_rows
from refusal_bench.experiments.preflight.estimates import measured, seconds
from refusal_bench.experiments.preflight.model_facts import PRESET_MODELS, Size, look_up
from refusal_bench.experiments.preflight.workload import loads
from refusal_bench.experiments.suites.settings import ModelSettings
from refusal_bench.experiments.suites.suite import parse_suite
from tests import architectures, tiny


@pytest.mark.parametrize("name", ["granitemoehybrid", "lfm2", "gpt2", "mixtral"])
def test_any_architecture_is_counted_as_transformers_builds_it(name, tmp_path):
    subject = architectures.make(name)
    size = look_up(ModelSettings(id=str(tiny.save(subject, tmp_path)))).size
    assert size.parameters == subject.model.num_parameters()
    assert size.has_experts or name != "mixtral"


@pytest.mark.parametrize(
    ("model", "kind", "d_mlp", "heads", "kv_heads", "d_head"),
    [
        ("google/gemma-2-2b-it", "gemma2", 9216, 8, 4, 256),
        ("google/gemma-3-1b-it", "gemma3_text", 6912, 4, 1, 256),
        ("meta-llama/Llama-3.1-8B-Instruct", "llama", 14336, 32, 8, 128),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama", 1536, 9, 3, 64),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "llama", 8192, 32, 32, 64),
    ],
)
def test_a_presets_model_has_the_size_of_its_published_dimensions(
    model, kind, d_mlp, heads, kv_heads, d_head
):
    size = PRESET_MODELS[model]
    config = AutoConfig.for_model(
        kind,
        num_hidden_layers=size.layers,
        hidden_size=size.d_model,
        vocab_size=size.vocabulary,
        tie_word_embeddings=size.tied,
        intermediate_size=d_mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=d_head,
    )
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() == size.parameters


def test_the_baselines_time_is_that_of_its_products_on_a_machine_with_no_other_limit():
    model, flops = Size(layers=10, d_model=1000, vocabulary=10, parameters=10**8), 1e9
    suite = parse_suite({"name": "n", "model": {"id": "m"}, "data": {"test_size": 50}, "max_new_tokens": 200})
    products = 2 * model.parameters * 100 * 200 / flops
    work = loads(suite, ["baseline"], None, model.layers, model.d_model, thinks=False)
    estimate = seconds(work.values(), 1, model, Speed("cpu", "float32", 0, flops, 1e99, 1e99), 128)
    assert products < estimate < 2 * products


def test_the_machine_is_measured_once_and_a_missing_device_is_no_failure(monkeypatch):
    speed = measured.__wrapped__("cpu", "float32")
    assert (speed.device, speed.dtype) == ("cpu", "float32") and min(speed[2:]) > 0
    monkeypatch.setattr("sys.executable", "false")
    assert measured.__wrapped__("cpu", "float32") == speed
    assert measured.__wrapped__("cuda", "float32") is None


@pytest.mark.parametrize(
    ("device", "spare", "rows"),
    [("cpu", 10**6, 128), ("cuda", 10**6, 512), ("cuda", 400, 64), ("cpu", -5, 8)],
)
def test_a_batch_takes_up_to_a_quarter_of_the_spare_memory(device, spare, rows):
    assert batch_rows(device, spare, 1) == rows
