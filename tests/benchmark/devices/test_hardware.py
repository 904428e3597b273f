import psutil
import pytest
import torch

from refusal_bench.benchmark.devices import hardware
from refusal_bench.benchmark.devices.hardware import Hardware, choose_hardware, has_nvidia_gpu, main_memory
from refusal_bench.benchmark.errors import InputError


@pytest.fixture
def machine(monkeypatch):
    def has(*parts):
        def cuda_bf16(including_emulation=True):
            return including_emulation or "cuda_bf16" in parts

        monkeypatch.setattr(torch.cuda, "is_available", lambda: "cuda" in parts)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", cuda_bf16)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in parts)
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: "cpu_bf16" in parts)

    return has


@pytest.mark.parametrize(
    ("parts", "asked", "chosen"),
    [
        (["cuda", "cuda_bf16"], (), ("cuda", "bfloat16")),
        (["cuda", "cpu_bf16"], (), ("cuda", "float32")),
        (["mps", "cpu_bf16"], (), ("mps", "float32")),
        (["cpu_bf16"], (), ("cpu", "bfloat16")),
        ([], (), ("cpu", "float32")),
        (["cuda", "cuda_bf16"], ("cpu",), ("cpu", "float32")),
        (["mps"], ("auto", "bfloat16"), ("mps", "bfloat16")),
    ],
)
def test_bfloat16_is_chosen_only_where_it_is_native(machine, parts, asked, chosen):
    machine(*parts)
    assert choose_hardware(*asked) == Hardware(*chosen)


def test_an_absent_device_is_refused(machine):
    machine("mps")
    with pytest.raises(InputError, match=r"model\.device.*cuda"):
        choose_hardware("cuda")


def test_a_gpu_that_torch_cannot_use_is_named_unless_the_cpu_was_asked_for(machine, monkeypatch, caplog):
    machine()
    monkeypatch.setattr(hardware, "has_nvidia_gpu", lambda: True)
    hardware._warn_once.cache_clear()
    assert choose_hardware("cpu").device == "cpu" and not caplog.records
    assert choose_hardware().device == choose_hardware().device == "cpu"
    assert caplog.text.count("NVIDIA") == 1
    with pytest.raises(InputError, match=r"model\.device.*NVIDIA"):
        choose_hardware("cuda")


def test_a_gpu_is_known_by_its_device_file_unless_the_user_hides_it(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").touch()
    assert not has_nvidia_gpu(tmp_path)
    (tmp_path / "dev/nvidia3").touch()
    assert has_nvidia_gpu(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not has_nvidia_gpu(tmp_path)


@pytest.mark.parametrize(
    ("group", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_a_jobs_limit_is_the_main_memory(tmp_path, group, file):
    assert main_memory(tmp_path) == psutil.virtual_memory().total
    files = {"proc/self/cgroup": f"2:cpu:/\n{group}\n", f"sys/fs/cgroup/{file}": "1000\n"}
    for name, text in (files | {"sys/fs/cgroup/job/step/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert main_memory(tmp_path) == 1000
