"""`make bench-growth`: how a whole run's time and peak memory grow with its SAE layers and with its prompts.

Each run is the ordinary command with an empty cache, on a short safety tune of SmolLM2-135M and random SAEs.
"""

from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import yaml
from rich.table import Table

from tools.speed.measuring import command, in_new_process
from tools.speed.output import publish
from tools.speed.workload import Sizes

_FEW_LAYERS = [16, 20, 24]
_RUNS = {"base": (_FEW_LAYERS, 1), "layers": (list(range(30)), 1), "prompts": (_FEW_LAYERS, 10)}


def _run(model, folder, layers, times):
    suite = {
        "model": {"id": str(model), "device": "cpu"},
        "data": {"discovery_size": 15 * times, "validation_size": 6 * times, "test_size": 14 * times},
        "sae": {"layers": layers, "path": str(folder / "layer{layer}")},
        "direction": {"layers": [24]},
        "experiments": ["steering"],
        "steering": {"methods": ["cossim_ap"], "sweep_k": []},
        "claims": {"only": []},
    }
    home = Path(mkdtemp(dir=folder))
    (home / "growth.yaml").write_text(yaml.safe_dump(suite))
    timing = command(home, "run", home / "growth.yaml")
    return {"seconds": timing.seconds, "peak_gb": timing.peak_gb}


def main():
    model = in_new_process("tools.known_answers.tunes.tuned")
    with TemporaryDirectory() as folder:
        in_new_process("tools.speed.preparation.prepare", model, Path(folder), Sizes())
        runs = {name: _run(model, Path(folder), *shape) for name, shape in _RUNS.items()}
    table = Table("SAE layers", "Requests a side", "Seconds", "Ratio", "Peak GB", "Ratio")
    for (layers, times), run in zip(_RUNS.values(), runs.values(), strict=True):
        run |= {"time_ratio": run["seconds"] / runs["base"]["seconds"]}
        run |= {"memory_ratio": run["peak_gb"] / runs["base"]["peak_gb"]}
        cells = (run[key] for key in ("seconds", "time_ratio", "peak_gb", "memory_ratio"))
        table.add_row(str(len(layers)), str(35 * times), *(f"{cell:.2f}" for cell in cells))
    publish("bench-growth.json", runs, [table], "cpu", "auto")


if __name__ == "__main__":
    main()
