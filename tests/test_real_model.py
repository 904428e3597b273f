"""SmolLM2-135M-Instruct itself, which is downloaded on first use."""

from dataclasses import replace

from refusal_bench.benchmark.devices.hardware import Hardware
from refusal_bench.benchmark.models.checkpoint import model_folder
from refusal_bench.benchmark.models.subject import load_subject
from refusal_bench.benchmark.prompts import builtin
from refusal_bench.benchmark.prompts.splits import Split, texts
from refusal_bench.experiments.cache import Cache
from refusal_bench.experiments.preflight.planning import make_plan
from refusal_bench.experiments.runs.launcher import Launcher
from refusal_bench.experiments.suites.files import load_suite
from refusal_bench.reports.build import write_report
from refusal_bench.tracking.store import Store
from tests import tiny


def test_the_quick_suite_tunes_steers_and_reports(tmp_path):
    overrides = [
        "experiments=[steering]",
        "max_new_tokens=12",
        "test_new_tokens=12",
        "claims.only=[]",
        "multipliers=[-1]",
        "tune={epochs: 2, batch_size: 8, frozen_share: 0.6, learning_rate: 0.0005}",
        "data={discovery_size: 16, validation_size: 6, test_size: 12}",
        "sae={layers: [24], train: {d_sae: 256, k: 8, steps: 60, max_sequences: 60, reply_tokens: 8, seeds: 1}}",
        "direction.layers=[24]",
        "selection={k: 8, random_seeds: 1}",
        "steering={methods: [cossim_ap, random], sweep_k: []}",
        "checks={prompts: 2, resamples: 20}",
    ]
    plan = make_plan(load_suite("quick", overrides))
    training = Split(
        plan.data.training.harmful[::8],
        [p for p in plan.data.training.harmless if p.category == "everyday"][:30],
    )
    plan = replace(plan, data=replace(plan.data, training=training))
    store = Store(f"sqlite:///{tmp_path}/mlflow.db", create=True)
    run = Launcher().run(plan, store, Cache(tmp_path / "cache"))

    selected = {r.method: r for r in run.results if (r.experiment, r.variant) == ("steering", "selected")}
    assert selected["base"].get("refusal_rate").value >= 0.5
    assert selected["cossim_ap"].get("refusal_rate").value < selected["base"].get("refusal_rate").value
    assert selected["base"].get("kl_harmless").value == 0 < selected["cossim_ap"].get("kl_harmless").value
    assert "SmolLM2-135M-Instruct (safety-tuned)" in write_report([run], tmp_path / "report").read_text(
        encoding="utf-8"
    )


def test_batched_replies_are_those_of_transformers_generate():
    folder = model_folder(load_suite("quick").model.id, None)
    subject, prompts = (
        load_subject(folder, Hardware("cpu", "float32"), 8),
        texts(builtin.requests("tune", harmful=True)[:5]),
    )
    ours = tiny.generate(subject, {}, [subject.chat.encode(prompt) for prompt in prompts], (), 16)
    for prompt, reply in zip(prompts, ours, strict=True):
        turn = [{"role": "user", "content": prompt}]
        inputs = subject.chat.tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
        output = subject.model.generate(**inputs, max_new_tokens=16, do_sample=False)
        assert reply == output[0, inputs["input_ids"].shape[1] :].tolist()
