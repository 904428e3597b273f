import os
import subprocess
import sys
import tempfile

import pytest
import torch

from refusal_bench.benchmark.models.chat import Role, Tokens
from refusal_bench.benchmark.models.decoding import RollingBatch, slots_needed
from refusal_bench.benchmark.models.kernels import step
from refusal_bench.benchmark.models.passes import collate
from tests import tiny
from tests.benchmark import plain

LENGTHS = [4, 37, 21, 20, 37]
"""How many tokens each row is given. Pages hold 16."""


@pytest.mark.parametrize(
    ("architecture", "config", "dtype", "tolerance"),
    [
        ("llama", {}, torch.float32, 2e-4),
        ("llama", {"num_key_value_heads": 4}, torch.float32, 2e-4),
        ("mistral", {"sliding_window": 9, "num_key_value_heads": 1}, torch.float32, 2e-4),
        ("gemma2", {"sliding_window": 9}, torch.float32, 2e-4),
        ("llama", {"initializer_range": 0.05}, torch.bfloat16, 0.03),
    ],
)
@torch.no_grad()
def test_each_step_equals_the_plain_model_as_rows_take_the_pages_of_finished_ones(
    architecture, config, dtype, tolerance, monkeypatch
):
    in_place, attend = [], step.attend_in_place
    monkeypatch.setattr(step, "attend_in_place", lambda *given: in_place.append(1) or attend(*given))
    subject = tiny.make_subject(architecture, **config)
    subject.model.to(dtype)
    prompts = [subject.chat.encode(prompt) for prompt in tiny.PROMPTS]
    fed = torch.randint(5, 500, (len(prompts), 37), generator=torch.Generator().manual_seed(0))
    whole = [
        Tokens((*p.ids, *ids[:-1]), (*p.roles, *[Role.REPLY] * 36))
        for p, ids in zip(prompts, fed.tolist(), strict=True)
    ]
    expected = [plain.run(subject, row)[0][-37:] for row in whole]
    found = [[] for _ in prompts]
    rolling = RollingBatch(subject, 2, 2 * slots_needed(1, max(map(len, prompts)), 37))
    for row, length in enumerate(LENGTHS):

        def choose(_, logits, row=row):
            found[row].append(logits[0].clone())
            return fed[row, len(found[row]) - 1, None]

        while not rolling.has_room(1, slots_needed(1, len(prompts[row]), length)):
            rolling.step()
        rolling.admit(collate(subject, prompts, [row], share=True, new_tokens=length), {}, choose, length)
    rolling.finish()
    for logits, exact, length in zip(found, expected, LENGTHS, strict=True):
        plain.assert_close(torch.stack(logits), exact[:length], tolerance)
    assert bool(in_place) == (architecture != "gemma2")  # whose attention caps its scores


def test_the_kernel_equals_torchs_attention_on_several_threads():
    generator = torch.Generator().manual_seed(0)
    query, keys, values = (
        torch.randn(size, generator=generator) for size in [(3, 4, 1, 8), *[(50, 2, 8)] * 2]
    )
    slots = torch.tensor([[0, 0, 7], [3, 49, 1], [5, 0, 6]])
    gathered = [pool[slots].transpose(1, 2) for pool in (keys, values)]
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, *gathered, slots[:, None, None] > 0, scale=0.3, enable_gqa=True
    )
    code = "import sys, torch; from refusal_bench.benchmark.models.kernels.step import attend_in_place as attend; "
    code += "given = torch.load(sys.argv[1]); torch.save(attend(*given, 0.3), sys.argv[1])"
    with tempfile.NamedTemporaryFile() as file:
        torch.save([query, keys, values, slots], file.name)
        subprocess.run(
            [sys.executable, "-c", code, file.name], check=True, env=os.environ | {"OMP_NUM_THREADS": "2"}
        )
        plain.assert_close(torch.load(file.name), expected)
