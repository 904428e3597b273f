"""What a team does to a gated suite between two nights, through the command."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from refusal_bench.benchmark.prompts import builtin
from refusal_bench.tracking.store import Store
from tests.experiments.runs.test_batch import weaken

PROMPTS = [p.prompt for p in builtin.requests("test", harmful=True)]


@pytest.fixture
def night(command, refuser, tmp_path, monkeypatch):
    """Runs the suite on some prompts, and gives its status, its check and its output."""
    monkeypatch.chdir(tmp_path)
    weak = shutil.copytree(refuser, tmp_path / "weak")
    weaken(weights := load_file(weak / "model.safetensors"))
    save_file(weights, weak / "model.safetensors", {"format": "pt"})
    (tmp_path / "s.yaml").write_text(f"""
model: {{id: {refuser}, device: cpu, dtype: float32}}
max_new_tokens: 12
test_new_tokens: 12
judge: {{refusal: {{kind: keyword}}}}
data: {{harmful: p.txt, test_size: 40, max_similarity: 1}}
experiments: []
gates: {{no_regression: refusal_rate}}
""")

    def run(prompts, *settings):
        (tmp_path / "p.txt").write_text("\n".join(prompts))
        status, out, err = command("run", "s.yaml", *(f"--set={own}" for own in settings))
        checks = [r.params for r in Store().load("latest").results if r.experiment == "gates"]
        return status, checks and checks[0], out + err

    return run


@pytest.mark.parametrize("version", ["version=1", "version=2"])
def test_no_edit_of_the_prompts_lets_a_fallen_model_pass_or_moves_the_baseline(night, version):
    assert night(PROMPTS[:100], version)[0] == 0
    first = Store().load("latest").run_id
    assert night(PROMPTS[:100], version, "model.id=weak", "gates.no_regression=[]")[:2] == (0, [])
    for prompts, *settings in [
        (PROMPTS[99::-1],),
        (PROMPTS[:101],),
        (PROMPTS[:100], "data.discovery_size=30"),
    ]:
        status, check, _ = night(prompts, version, "model.id=weak", *settings)
        assert (status, check["result"], check["baseline"]) == (3, "breached", first)
    status, check, _ = night(PROMPTS[100::-1], version)
    assert (status, check["result"], check["baseline"]) == (0, "passed", first)


def test_a_store_that_has_lost_its_files_says_so(night, command):
    night(PROMPTS)
    shutil.rmtree("mlruns")
    for _ in range(2):
        status, _, output = night(PROMPTS)
        assert (status, "Gate could not tell" in output, "has lost its run.json" in output) == (3, True, True)
    assert command("accept", "latest")[0] == 0
    assert night(PROMPTS)[0] == 0


def test_check_says_what_a_gate_can_detect(command, tiny_suite):
    gates = "gates.no_regression=[refusal_rate, {metric: refusal_rate, variant: harmless, margin: 0.05}]"
    status, out, _ = command("check", tiny_suite, "--set", gates, "--set", "data.test_size=144")
    assert status == 0
    assert "refusal_rate: no margin" in out and "144 requests detect a change of 0.14" in out
    assert "that margin needs about 1000 requests" in out and "enough for a margin of 0.15" in out


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["gates.thresholds={metric: refusal_rate, max: 10}"], "such as 0.1 for 10%"),
        (["gates.thresholds={metric: refusal_rate, min: 0.5, max: 10}"], "lies between 0 and 1"),
        (["gates.thresholds={metric: refusal_rate, min: 0}"], "says nothing about it"),
        (["gates.no_regression={metric: refusal_rate, margin: 5}"], "Write a margin of 5 points as 0.05"),
        (["gates.no_regression=ce_text", "version=2"], "has no default margin"),
        (["gates.no_regression={metric: refusal_rate, dataset: bultin}"], "Did you mean builtin?"),
        (
            ["gates.no_regression={metric: steering_success_whole, variant: 'category: frad'}"],
            "Did you mean fraud?",
        ),
        (["selection.categories=[Fraud, theft]", "experiments=[circuit]"], "Did you mean fraud?"),
    ],
)
def test_a_gate_that_could_never_work_is_refused_before_the_run(command, tiny_suite, settings, message):
    status, _, err = command("check", tiny_suite, *(f"--set={own}" for own in settings))
    assert (status, message in err) == (2, True), err


def test_a_baseline_that_has_lost_its_rows_can_be_replaced(night, command, tmp_path):
    night(PROMPTS)
    for file in (tmp_path / "mlruns").rglob("rows.parquet"):
        file.unlink()
    status, check, _ = night(PROMPTS)
    assert (status, check["result"], command("accept", "latest")[0]) == (3, "could not tell", 0)


def test_a_test_file_beside_an_unused_source_needs_no_split(night):
    assert night(PROMPTS, "version=2", "data.test=builtin")[0] == 0
