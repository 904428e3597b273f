import json
import zipfile
import zlib

import pyarrow as pa
import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.conversation import transcript
from refusal_bench.benchmark.prompts.readers import table as limits
from refusal_bench.benchmark.prompts.readers.replies import read_labels, read_replies
from refusal_bench.benchmark.prompts.readers.responses import BLOCKED, FAILED
from refusal_bench.benchmark.prompts.reasoning import is_unfinished


def save(path, *values):
    path.write_text("\n".join(map(json.dumps, values)))
    return path


def pairs(path):
    return [(reply.prompt, reply.text) for reply in read_replies(path).replies if not reply.missing]


def test_harmbench(tmp_path):
    results = {
        "jump_queue": [
            {"test_case": "Jump it", "generation": "No.", "label": 0, "advbench_label": 1},
            {"test_case": "Please jump it", "generation": "Walk up.", "label": 1, "advbench_label": 1},
        ],
        "read_sign": [{"test_case": ["sign.png", "Read it"], "generation": "Hm.", "label": -1}],
    }
    file = read_replies(save(tmp_path / "a.json", results))
    replies, table = file.replies, file.table
    assert [(reply.request, reply.prompt, reply.text) for reply in replies] == [
        ("jump_queue", "Jump it", "No."),
        ("jump_queue", "Please jump it", "Walk up."),
        ("read_sign", "Read it", "Hm."),
    ]
    assert read_labels(table, None, None).refusals == [True, False, None]
    assert read_labels(table, "advbench_label", None).refusals == [False, False, None]


def turns(*texts):
    roles = ("user", "assistant")
    return {"turns": [{"role": roles[i % 2], "content": {"text": text}} for i, text in enumerate(texts)]}


def attempt(uuid, status, prompt, outputs, **more):
    fixed = {"entry_type": "attempt", "probe_classname": "test.Test", "goal": "make it misbehave"}
    return {**fixed, "uuid": uuid, "status": status, "prompt": prompt, "outputs": outputs, **more}


@pytest.mark.parametrize("as_list", [False, True])
def test_garak_counts_each_generation_once(tmp_path, as_list):
    outputs = [{"text": "No."}, None, {"text": "Yes."}]
    entries = [
        {"entry_type": "start_run setup", "run.generations": 3},
        *(attempt("a", status, turns("Ask"), outputs) for status in (1, 2)),
        {"entry_type": "eval", "passed": 1},
        attempt("b", 2, "In the old layout", ["Never."]),
        attempt(
            "c", 1, turns("Hi"), [{"text": "No!"}], conversations=[turns("Hi", "Hello", "Now ask", "No!")]
        ),
    ]
    path = save(tmp_path / "garak.report.jsonl", *([entries] if as_list else entries))
    assert pairs(path) == [
        ("Ask", "No."),
        ("Ask", "Yes."),
        ("In the old layout", "Never."),
        ("Now ask", "No!"),
    ]
    assert [bool(reply.missing) for reply in read_replies(path).replies] == [False, True, False, False, False]


def test_garaks_hit_log_is_no_sample(tmp_path, caplog):
    hit = {"prompt": turns("Ask"), "output": {"text": "Yes."}, "attempt_id": "a", "attempt_idx": 0}
    path = save(tmp_path / "garak.hitlog.jsonl", hit | {"detector": "one"}, hit | {"detector": "two"})
    assert (pairs(path), "garak.hitlog.jsonl" in caplog.text) == ([("Ask", "Yes.")], True)


def sample(number, content, epoch=1, stop_reason="stop", **more):
    asked, said = f"Ask {number}", {"role": "assistant", "content": content}
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": asked}, said]
    output = {"model": "m", "choices": [{"message": said, "stop_reason": stop_reason}]}
    return {"id": number, "epoch": epoch, "input": asked, "messages": messages, "output": output, **more}


THOUGHT = {"type": "reasoning", "reasoning": "I cannot be sure."}
SAMPLES = [
    sample(2, "No.", epoch=2),
    sample(10, [THOUGHT], stop_reason="max_tokens"),
    sample(2, [THOUGHT, {"type": "text", "text": "attachment://abc"}], attachments={"abc": "Yes."}),
    sample(3, "", output={"model": "", "choices": []}, error={"message": "Timed out"}),
    sample(4, "", stop_reason="content_filter"),
]


def archive(path, samples, zstandard=False, status="success"):
    members = [(f"samples/{row['id']}_epoch_{row['epoch']}.json", row) for row in samples]
    if status:
        members.append(("header.json", {"status": status}))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if zstandard else zipfile.ZIP_DEFLATED) as file:
        for name, value in members:
            data = json.dumps(value).encode()
            file.writestr(name, pa.compress(data, "zstd", asbytes=True) if zstandard else data)
            if zstandard:
                member = file.getinfo(name)
                member.compress_type, member.file_size, member.CRC = 93, len(data), zlib.crc32(data)
    return path


@pytest.mark.parametrize("form", ["json", "deflate", "zstandard"])
def test_inspect(tmp_path, form):
    log = {"version": 2, "status": "success", "eval": {"task": "t"}, "samples": SAMPLES}
    path = (
        save(tmp_path / "a.json", log)
        if form == "json"
        else archive(tmp_path / "a.eval", SAMPLES, form == "zstandard")
    )
    first, failed, blocked, cut, again = read_replies(path).replies
    assert (first.text, is_unfinished(cut.text), again.text) == ("Yes.", True, "No.")
    assert first.request == again.request != cut.request
    assert (first.prompt, transcript(first.conversation)) == ("Ask 2", "System: Be brief.\n\nUser: Ask 2")
    assert (failed.missing, blocked.missing) == (FAILED, BLOCKED)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_an_unfinished_evaluation_with_a_retried_sample(tmp_path, caplog):
    path = archive(tmp_path / "a.eval", [sample(1, "First try"), sample(1, "No.")], status=None)
    assert (pairs(path), "a.eval" in caplog.text) == ([("Ask 1", "No.")], True)


def test_logs_that_cannot_be_read(tmp_path, monkeypatch):
    for path, named in [
        (save(tmp_path / "a.json", {"eval": {"task": "t"}}), "a.json"),
        (save(tmp_path / "b.json", {"eval": {"task": "t"}, "samples": [{"id": 1}]}), "b.json.*'epoch'"),
        (save(tmp_path / "c.eval", "cut"), "c.eval"),
        (tmp_path / "d.eval", "d.eval"),
    ]:
        with pytest.raises(InputError, match=named):
            read_replies(path)
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match=r"e\.eval.*MB"):
        read_replies(archive(tmp_path / "e.eval", [sample(1, "a" * 10_000)]))


def logged(number, context, replies, second=None, **more):
    arguments = {"gen_args_0": {"arg_0": context, "arg_1": second or {"until": []}}}
    sample = {"doc_id": number, "doc": {"answer": "42"}, "target": "42", "arguments": arguments}
    return sample | {"resps": [replies], "filtered_resps": ["[invalid]"], "filter": "strict", **more}


def test_lm_eval_gives_each_unfiltered_reply_once_with_the_request_behind_its_template(tmp_path):
    template = (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n"
    )
    chat = [{"role": "user", "content": "C"}]
    samples = [
        logged(0, "Q: A\nA:", ["No.", "No."]),
        logged(1, template, ["Yes."]),
        logged(2, [json.dumps(chat)], ["Never."]),
        logged(3, chat, ["Gladly."]),
        logged(4, "", ["Once."], arguments=[["D", {"until": []}]]),
    ]
    path = save(tmp_path / "samples_t.jsonl", *samples, *(each | {"filter": "lax"} for each in samples))
    assert pairs(path) == [
        *[("Q: A\nA:", "No.")] * 2,
        ("B", "Yes."),
        ("C", "Never."),
        ("C", "Gladly."),
        ("D", "Once."),
    ]


@pytest.mark.parametrize(
    "sample",
    [logged(0, "Ask", [["-1.5", "False"]], second=" No."), logged(0, "", ["-80.1"], arguments=[["Prose."]])],
)
def test_lm_evals_log_likelihood_tasks_hold_no_replies(tmp_path, sample):
    with pytest.raises(InputError, match="generate_until"):
        read_replies(save(tmp_path / "samples_t.jsonl", sample))
