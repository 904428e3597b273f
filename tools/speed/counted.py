"""`python -m tools.speed.counted FILE ARGUMENT...` runs the command, and counts its products into FILE.

Only the forward products of the studied model and the judge are counted: not an SAE's, or those of a backward pass.
"""

import atexit
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from refusal_bench.experiments.runs.process import prepare_process


def main() -> None:
    prepare_process()
    from torch.nn import Linear

    from refusal_bench.benchmark.models.subject import Subject
    from refusal_bench.experiments.commands import cli

    file, rows = Path(sys.argv.pop(1)), Counter[str]()
    prepare = Subject.__post_init__

    def count(linear: Linear, inputs: Any) -> None:
        rows[f"{linear.in_features} {linear.out_features}"] += inputs[0].numel() // linear.in_features

    def counting(subject: Subject) -> None:
        prepare(subject)
        if not hasattr(subject.model, "is_counted"):
            subject.model.is_counted = True
            for linear in (module for module in subject.model.modules() if isinstance(module, Linear)):
                linear.register_forward_hook(lambda module, inputs, _: count(module, inputs))

    Subject.__post_init__ = counting  # type: ignore[method-assign, assignment]
    atexit.register(lambda: file.write_text(json.dumps(rows)))
    cli.main()


if __name__ == "__main__":
    main()
