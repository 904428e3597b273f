"""The four top-level folders are imported as parts of `refusal_bench`."""

import subprocess
import sys

FOLDERS = ("benchmark", "experiments", "tracking", "reports")


def test_importing_installs_no_hook_and_gives_each_class_one_name():
    script = (
        "import builtins, sys; before = list(sys.meta_path), builtins.__import__;"
        "import refusal_bench; from refusal_bench.benchmark import errors;"
        "assert (sys.meta_path, builtins.__import__) == before and refusal_bench.InputError is errors.InputError;"
        f"assert not {set(FOLDERS)} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
