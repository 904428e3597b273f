import pytest

from refusal_bench.benchmark.devices.hardware import Speed, batch_rows
from refusal_bench.experiments.preflight.architectures import dense, from_config
from refusal_bench.experiments.preflight.duration import measured, seconds
from refusal_bench.experiments.suites.suite import parse_suite
from tests import architectures


@pytest.mark.parametrize("name", ["granitemoehybrid", "lfm2", "falcon_h1", "gemma4_text", "gpt2", "mixtral"])
def test_any_architecture_is_counted_as_transformers_builds_it(name):
    model = architectures.make(name).model
    assert from_config(model.config.to_dict()).parameters == model.num_parameters()


def test_idle_experts_are_not_active():
    found = from_config(architectures.make("mixtral").model.config.to_dict())
    layers, idle, matrices = 4, 2, 3
    assert found.parameters - found.active == layers * idle * matrices * 32 * 64


def test_the_baselines_time_is_that_of_its_products_on_a_machine_with_no_other_limit():
    model, flops = dense(10, 1000, 2000, 10, 10, 100, 10), 1e9
    suite = parse_suite({"name": "n", "model": {"id": "m"}, "data": {"test_size": 50}, "max_new_tokens": 200})
    products = 2 * model.parameters * 100 * 200 / flops
    found = seconds(suite, ["baseline"], None, model, Speed("cpu", "float32", 0, flops, 1e99, 1e99), 128)
    assert products < found < 3 * products


def test_the_machine_is_measured_once_and_a_missing_device_is_no_failure(monkeypatch):
    found = measured.__wrapped__("cpu", "float32")
    assert (found.device, found.dtype) == ("cpu", "float32") and min(found[2:]) > 0
    monkeypatch.setattr("sys.executable", "false")
    assert measured.__wrapped__("cpu", "float32") == found
    assert measured.__wrapped__("cuda", "float32") is None


@pytest.mark.parametrize(
    ("device", "spare", "rows"),
    [("cpu", 10**6, 128), ("cuda", 10**6, 512), ("cuda", 400, 64), ("cpu", -5, 8)],
)
def test_a_batch_takes_up_to_a_quarter_of_the_spare_memory(device, spare, rows):
    assert batch_rows(device, spare, 1) == rows
