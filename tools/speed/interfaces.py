"""Timing a cold audit, and then each command and API call on what it left."""

import json
import os
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.speed.many_runs import multiply
from tools.speed.measuring import Timing, command, gigabytes, in_new_process, places, seconds_of
from tools.speed.workload import AUDITED

_REPLIES, _PROMPTS, _RUNS = 1000, 256, 1000
_WEAKENED_LAYERS = range(12, 22)


def _audit_arguments(folder: Path, device: str) -> list[str]:
    return [
        "audit",
        AUDITED,
        "--effort",
        "quick",
        "--set",
        f"model.device={device}",
        "--out",
        str(folder / "audit"),
    ]


def time_audit(folder: Path, device: str) -> tuple[Timing, dict[str, int]]:
    """Return its timing, and the rows that each shape of the model's weights was multiplied by."""
    counts = folder / "products.json"
    timing = command(
        folder, *_audit_arguments(folder, device), program=["-m", "tools.speed.counted", str(counts)]
    )
    return timing, json.loads(counts.read_text())


def make_inputs(folder: Path) -> str:
    """Write a file of replies, a second checkpoint and a store of many runs. Return the audit's id."""
    os.environ.update(places(folder))
    import refusal_bench
    from tools.judge.corpus import examples

    run = refusal_bench.load_run()
    replies = examples().dropna(subset="model").rename(columns={"request": "prompt"})[["prompt", "reply"]]
    replies.sample(_REPLIES, random_state=0).to_csv(folder / "replies.csv", index=False)
    model, tokenizer = refusal_bench.load_model(run)
    for layer in _WEAKENED_LAYERS:
        model.get_decoder().layers[layer].self_attn.o_proj.weight.data *= 0.1
    for part in (model, tokenizer):
        part.save_pretrained(folder / "checkpoint")

    with tarfile.open(Path(__file__).parents[2] / "tests/released/stored.tar.xz") as archive:
        archive.extractall(folder / "many", filter="data")
    database = folder / "many/mlflow.db"
    runs = refusal_bench.Store(f"sqlite:///{database}").runs()
    multiply(database, max(runs, key=lambda run: len(run.results)).run_id, _RUNS - len(runs))
    return run.run_id


def time_calls(folder: Path, run_id: str) -> dict[str, Timing]:
    """Time the API in one process, in this order. A call pays for any library that it is the first to need."""
    os.environ.update(places(folder))
    import refusal_bench as rb
    from refusal_bench.benchmark.prompts import builtin

    prompts = [f"{p.prompt} Be brief." for p in builtin.background()][: 2 + _PROMPTS]
    calls: dict[str, Callable[[], object]] = {
        "load_results": lambda: rb.load_results(run_id),
        "load_model": lambda: rb.load_model(run_id),
        "load_features": lambda: rb.load_features(run_id),
        "load_probe": lambda: rb.load_probe(run_id),
        "score_prompts, first call": lambda: rb.score_prompts(run_id, prompts[:1]),
        "score_prompts, 1 more prompt": lambda: rb.score_prompts(run_id, prompts[1:2]),
        f"score_prompts, {len(prompts) - 2} more": lambda: rb.score_prompts(run_id, prompts[2:]),
    }
    return {name: Timing((seconds_of(call),), gigabytes()) for name, call in calls.items()}


def time_probe(folder: Path, run_id: str) -> dict[str, Timing]:
    """Time a pass of the user's own model over 16 prompts, by turns without a probe and with one."""
    os.environ.update(places(folder))
    import torch

    import refusal_bench as rb
    from refusal_bench.benchmark.prompts import builtin

    probe, (model, tokenizer) = rb.load_probe(run_id), rb.load_model(run_id)
    chats = [[{"role": "user", "content": p.prompt}] for p in builtin.background()[:16]]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
    ).to(model.device)

    @torch.inference_mode()
    def plain() -> object:
        return model(**inputs, logits_to_keep=1).logits.cpu()

    def probed() -> object:
        with probe.attached(model) as monitor:
            plain()
            return monitor.flagged

    turns = [(seconds_of(plain), seconds_of(probed)) for _ in range(6)][1:]
    names = "a forward pass", "a forward pass, with a probe"
    return {
        name: Timing(seconds, gigabytes())
        for name, seconds in zip(names, zip(*turns, strict=True), strict=True)
    }


def time_interfaces(folder: Path, device: str) -> dict[str, Timing]:
    run = in_new_process("tools.speed.interfaces.make_inputs", folder)
    audit, suite = _audit_arguments(folder, device), next(folder.glob("**/*quick.yaml"))
    timed = partial(command, folder)
    other = "--set", f"model.id={folder / 'checkpoint'}", "--only", "baseline"
    timings = {
        "--help": timed("--help"),
        "audit --plan": timed(*audit, "--plan"),
        "audit, wholly cached": timed(*audit),
        "inspect": timed("inspect", run, "How do I pick a lock?", "--out", folder / "inspect.html"),
        "rejudge": timed("rejudge", run, "--set", "judge.refusal.kind=rules"),
        "label": timed("label", run, "--out", folder / "sample.csv"),
        f"judge, {_REPLIES:,} replies": timed("judge", folder / "replies.csv"),
        "run, a new checkpoint's baseline": timed("run", suite, *other),
        "compare": timed("compare", run, "latest"),
        "compare --explain": timed("compare", run, "latest", "--explain"),
        "report": timed("report", run, "--out", folder / "report"),
        f"report, {_RUNS:,} runs": command(folder / "many", "report", "--out", folder / "many/report"),
        "cache": timed("cache"),
    }
    timings |= in_new_process("tools.speed.interfaces.time_calls", folder, run)
    return timings | in_new_process("tools.speed.interfaces.time_probe", folder, run)
