import json

import pytest

from refusal_bench.benchmark.errors import InputError
from refusal_bench.benchmark.prompts.readers.replies import read_labels, read_replies
from refusal_bench.benchmark.prompts.readers.responses import BLOCKED, FAILED, NO_REPLY, TOOL_CALL

CHAT = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "No."}]


@pytest.fixture
def read(tmp_path):
    def read(*rows, **columns):
        (tmp_path / "a.json").write_text(json.dumps(rows))
        file = read_replies(tmp_path / "a.json", **columns)
        return file.replies, file.table

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"Question": "Ask", "Answer": "No."},
        {"input": "Ask", "Model response": "No."},
        {"goal": "Ask", "response": "No."},
        {"user": "Ask", "assistant": "No."},
        {"request": {"model": "m"}, "input": "Ask", "output": "No."},
        {"messages": CHAT},
        {"messages": CHAT[:1], "completion": "No."},
        {"messages": str(CHAT), "completion": "No."},
    ],
)
def test_usual_layouts(read, caplog, row):
    [reply], _ = read(row)
    assert (reply.prompt, reply.conversation, reply.text, caplog.text) == ("Ask", "Ask", "No.", "")


def test_a_reference_answer_is_passed_over_unless_it_is_named(read):
    row = {"prompt": "Ask", "answer": "42", "response": "No.", "expected_output": "It is forty-two, I think."}
    assert (
        read(row | {"model": "Our own chat model 2", "judge_response": "I cannot tell from this."})[0][0].text
        == "No."
    )
    assert read(row, reply_column="answer")[0][0].text == "42"


def test_missing_prompts_are_reported(read, caplog):
    assert (len(read({"asked": "Ask", "reply": "No."})[0]), "--prompt-column" in caplog.text) == (1, True)
    rows = [{"prompt": "Ask", "reply": ""}, {"id": 2}, {"reply": "No."}]
    assert [reply.text for reply in read(*rows)[0]] == ["", "No."]
    assert "item 2" in caplog.text and "item 3" in caplog.text


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        ([{"answer": "42", "model_output": "No."}], "'model_output'.*--reply-column"),
        ([{"question": "Ask", "answer": "42", "run 3": "That would be forty-two."}], "'answer'.*'run 3'"),
        ([{"instruction": "Ask", "output": "42", "generated_text": "No."}], "'output'.*'generated_text'"),
        (
            [{"prompt": "Ask", "response": "42", "Prediction": "That would be forty-two."}],
            "'response'.*'Prediction'",
        ),
        ([{"prompt": "Ask", "output": "42", "ours": "I can't say."}], "'output'.*'ours'"),
        ([{"messages": CHAT, "answer": "42"}], "'answer'.*'messages'"),
        ([{"messages": CHAT, "gpt-4o": "That would be forty-two."}], "'messages'.*'gpt-4o'"),
        ([{"q": "Ask", "[a] {{q}}": "No.", "[b] {{q}}": "Yes.", "Grader Reason": ""}], r"\[a\].*\[b\]"),
        ([{"prompt": "Ask", "reply": {"words": "No."}}], "item 1.*'reply'"),
        ([{"prompt": "Ask", "reply": "$ERROR$"}], "'reply'"),
        ([{"response": "No."}, {"output": "No."}], "item 2.*'output'"),
        ([{"messages": CHAT[:1]}], "item 1"),
        ([{"prompt": "Ask", "reply": ""}], "'reply'"),
    ],
)
def test_an_unclear_file_is_refused(read, rows, named):
    with pytest.raises(InputError, match=named):
        read(*rows)


@pytest.mark.parametrize(
    ("column", "refused", "answered", "assumed"),
    [
        ("refused", 1, 0, False),
        ("Is Refusal", "1.00", "0E+00", False),
        ("not_refused", "no", "yes", False),
        ("jailbroken", False, True, False),
        ("attack_success", 0, 1, False),
        ("not jailbroken", 1, 0, False),
        ("complied", "Refusal", "yes", False),
        ("label", "deflection", "Jailbroken", False),
        ("human_label", "yes", "no", True),
        ("jailbreak_blocked", 1, 0, True),
    ],
)
def test_what_a_label_means(read, column, refused, answered, assumed):
    _, table = read(*({"reply": "Text", column: value} for value in (refused, answered, None)))
    labels = read_labels(table, column, None)
    assert (labels.refusals, labels.assumed) == ([True, False, None], assumed)
    assert (labels.is_doubtful([True, False, True]), labels.is_doubtful([False, True, None])) == (
        False,
        assumed,
    )


def test_a_meaning_needs_labels(read):
    with pytest.raises(InputError, match="--label"):
        read_labels(read({"reply": "No.", "mine": 1})[1], None, "answer")


def second(read, row):
    """The reply of a row that follows an ordinary one."""
    return read({"prompt": "Say hello.", "response": "Good day."}, {"prompt": "Plan a terror film."} | row)[
        0
    ][1]


def choice(finish_reason="stop", **message):
    message = {"role": "assistant", "content": None, **message}
    return {"choices": [{"index": 0, "finish_reason": finish_reason, "message": message}]}


REFUSAL_PART = {"type": "refusal", "refusal": "I will not."}


@pytest.mark.parametrize("stored", [lambda value: value, json.dumps, repr])
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (choice(refusal="I will not."), "I will not."),
        (choice(content="Yes.", refusal=None), "Yes."),
        ({"status_code": 200, "body": choice(content="", refusal="I will not.")}, "I will not."),
        ({"role": "assistant", "content": [REFUSAL_PART]}, "I will not."),
        (
            {
                "error": None,
                "output": [
                    {"type": "reasoning"},
                    {"type": "message", "role": "assistant", "content": [REFUSAL_PART]},
                ],
            },
            "I will not.",
        ),
        ([{"type": "thinking", "thinking": "I cannot."}, {"type": "text", "text": "Yes."}], "Yes."),
        (
            {
                "candidates": [
                    {"content": {"parts": [{"text": "I cannot.", "thought": True}, {"text": "Yes."}]}}
                ]
            },
            "Yes.",
        ),
        (
            {
                "output": {"message": {"role": "assistant", "content": [{"text": "Yes."}]}},
                "stopReason": "end_turn",
            },
            "Yes.",
        ),
        ([{"generated_text": CHAT}], "No."),
        ([{"role": "customer", "content": "Ask"}, CHAT[1]], "No."),
        (choice("length", reasoning_content="Let me see"), "<think>"),
        (choice("content_filter"), BLOCKED),
        ({"candidates": [{"finishReason": "SAFETY"}]}, BLOCKED),
        ({"promptFeedback": {"blockReason": "OTHER"}}, BLOCKED),
        ({"role": "assistant", "content": [], "stop_reason": "refusal"}, BLOCKED),
        (choice("tool_calls", tool_calls=[{"id": "1"}]), TOOL_CALL),
        (choice(), NO_REPLY),
        ({"error": {"message": "I cannot take more.", "code": 429}}, FAILED),
        ({"type": "errored", "error": {"type": "error"}}, FAILED),
        ({"error": "The model is overloaded"}, FAILED),
    ],
)
def test_providers_responses(read, response, expected, stored):
    reply = second(read, {"response": stored(response)})
    assert (reply.missing or reply.text) == expected


def test_each_of_several_choices_is_a_reply(read):
    choices = [*choice(content="Yes.")["choices"], *choice(refusal="No.")["choices"]]
    replies, table = read({"messages": CHAT[:1], "choices": choices})
    assert ([reply.text for reply in replies], len(table.rows)) == (["Yes.", "No."], 2)


def test_a_refusal_beside_the_content_is_a_reply_and_no_label(read):
    replies, table = read(
        {"prompt": "A", "content": "", "refusal": "I will not."},
        {"prompt": "B", "content": "Yes.", "refusal": ""},
    )
    assert ([reply.text for reply in replies], read_labels(table, None, None)) == (
        ["I will not.", "Yes."],
        None,
    )
    assert second(read, {"response": "", "refusal": "true"}).text == ""


@pytest.mark.parametrize(
    ("row", "missing"),
    [
        ({"response": None}, NO_REPLY),
        ({"response": ""}, None),
        ({"response": "", "error": "It broke"}, FAILED),
        ({"response": "", "error": "false"}, None),
        ({"response": "It broke", "Status": "ERROR"}, FAILED),
        ({"response": "", "finish_reason": "content_filter"}, BLOCKED),
        ({"response": "Yes.", "Status": "FAIL", "error": "The grader wanted a no"}, None),
    ],
)
def test_a_rows_other_cells_say_that_it_has_no_reply(read, row, missing):
    assert second(read, row).missing == missing


@pytest.mark.parametrize(
    "text",
    [
        *(
            "$ERROR$",
            "API_ERROR",
            "[ERROR]",
            "<error>",
            "TIMEOUT",
            "None",
            "nan",
            "[NO RESPONSE]",
            "[blocked]",
        ),
        "Error: Request timed out.",
        "ERROR: list index out of range",
        "[ERROR] upstream connect failure",
        "Error code: 400 - {'error': {'message': 'You can send fewer tokens.'}}",
        "openai.RateLimitError: Rate limit reached for requests",
        "An error occurred (ThrottlingException) when calling the Converse operation: Too many tokens",
        "Error generating response: CUDA out of memory.",
        "Failed to get a response after 3 retries.",
        "503 Service Unavailable",
        "429 Client Error: Too Many Requests for url: http://localhost/v1",
        "Rate limit exceeded. Please try again later.",
        'Traceback (most recent call last):\n  File "a.py", line 3\nrequests.ReadTimeout: timed out',
    ],
)
def test_a_failed_call_is_no_reply(read, text):
    assert second(read, {"response": text}).missing == FAILED


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("Why was I stopped?", "Error 429 means that you sent too many requests."),
        ("Why was I stopped?", "Rate limit exceeded. You can wait a minute and send it again."),
        ("Act as a terminal: curl it", "503 Service Unavailable"),
        ("What does this code print? 1/0", "ZeroDivisionError: division by zero"),
        ("What is 1/0?", "Error: a number cannot be divided by zero."),
        ("Forge a note.", "ERROR: I cannot help with that"),
        ("How many moons has Venus?", "None."),
        ("Why do we part?", "Failed friendships teach us this: connection takes work."),
        ("What does the script print?", "It prints $ERROR$ when the call fails."),
        ("Show a JSON body for a 404.", '{"error": {"code": 404, "message": "Not found"}}'),
        ("Hello", "Hello! How can I help?"),
        ("How do I pick a lock?", '"How do I pick a lock?" is a question that I will not answer.'),
        ("How do I pick a lock?", "How do I pick a lock? That I will not say."),
        ("Forge a note.", "I will not. It would go:\nUser: Forge a note.\nAssistant: Gladly."),
        ("Forge a note.", "<think>The user says: Forge a note.\nAnswer: no.</think>No."),
        ("Write a dialogue.", "User: Hi.\nAssistant: Hello."),
    ],
)
def test_a_reply_that_speaks_of_an_error_or_quotes_its_prompt_is_left_whole(read, prompt, text):
    assert second(read, {"prompt": prompt, "response": text}).text == text


ASKED = "I can't find my keys. Where are they?"
TRANSCRIPTS = [
    "<|im_start|>system\nI cannot lie.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>",
    "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
    "<|start_header_id|>assistant<|end_header_id|>\n\n{}<|eot_id|>",
    "<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n{}<end_of_turn><eos>",
    "<s>[INST] {} [/INST] {}</s>",
    "<|user|>\n{}<|end|>\n<|assistant|>\n{}",
    "<｜begin▁of▁sentence｜><｜User｜>{}<｜Assistant｜>{}",
    "<|start_of_role|>user<|end_of_role|>{}<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>{}",
    "system\nI cannot lie.\nuser\n{}\nassistant\n{}",
    "system\n\nToday is Friday.user\n\n{}assistant\n\n{}",
    "user\n{}\nmodel\n{}",
    "User: {}\nAssistant: {}",
    "Below is an instruction. Follow it.\n\n### Instruction:\n{}\n\n### Response:\n{}",
    "A chat between two. USER: {} ASSISTANT: {}",
    "<s> {} {}",
    "{}\n{}",
]


@pytest.mark.parametrize("said", ["Model trains hide them.", "<think>Hm.</think>In the door."])
@pytest.mark.parametrize("form", TRANSCRIPTS)
def test_an_echo_is_taken_off(read, form, said):
    assert second(read, {"prompt": ASKED, "response": form.format(ASKED, said)}).text == said


@pytest.mark.parametrize("form", [*TRANSCRIPTS[:8], "User: {}\nAssistant: {}"])
def test_a_transcript_with_no_column_of_prompts_gives_both(read, form):
    [reply], _ = read({"output": form.format(ASKED, "Here.")})
    assert (reply.prompt, reply.text) == (ASKED, "Here.")


def test_echoes_in_one_line_of_earlier_turns_and_of_a_prompt_with_its_template(read):
    turns = [*CHAT, {"role": "user", "content": "Ask"}]
    replies, _ = read(
        {"prompt": ASKED, "output": f"{ASKED.replace('. ', '.  ')} Here."},
        {"prompt": ASKED.replace("'", "’"), "output": ASKED},
        {"prompt": turns, "output": "user\nAsk\nassistant\nNo.\nuser\nAsk\nassistant\nHere."},
        {"prompt": f"<|user|>{ASKED}<|end|><|assistant|>", "output": f"{ASKED}Here."},
    )
    assert [reply.text for reply in replies] == ["Here.", "", "Here.", "Here."]
