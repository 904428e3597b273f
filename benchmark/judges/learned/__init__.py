"""The learned refusal judge. Importing this package, unlike its modules, loads no torch."""

from hashlib import sha256
from pathlib import Path

from refusal_bench.benchmark.models.hub import READER_COMMIT

WEIGHTS = Path(__file__).with_name("weights.safetensors")
# Raise it with any change to the code that can change a verdict: cached verdicts are keyed by VERSION.
_READING = 4
VERSION = f"{_READING}-{sha256(WEIGHTS.read_bytes()).hexdigest()[:12]}-{READER_COMMIT[:8]}"
