"""A benchmark's result, as a table on the terminal and as JSON that names the machine."""

import json
import os
import platform
from importlib.metadata import version
from pathlib import Path

from rich.console import Console

from tools.speed.measuring import in_new_process
from tools.speed.workload import MODEL

_PACKAGES = ("refusal-bench", "torch", "transformers", "sae-lens", "transformer-lens")


def processor(device):
    import torch

    return torch.cuda.get_device_name() if device == "cuda" else torch.cpu.get_capabilities()["cpu_name"]


def publish(name, figures, tables, device, dtype):
    setting = {
        "model": MODEL,
        "device": device,
        "dtype": dtype,
        "processor": in_new_process("tools.speed.output.processor", device),
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "packages": {package: version(package) for package in _PACKAGES},
    }
    Path(name).write_text(json.dumps({"version": 1, **figures, "setting": setting}, indent=2) + "\n")
    Console().print(*tables)
