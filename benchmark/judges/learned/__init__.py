"""The learned refusal judge. Importing this package, unlike its `judge` module, loads no torch."""

from hashlib import sha256
from pathlib import Path

from refusal_bench.benchmark.models.checkpoint import ENCODER_COMMIT

HEAD = Path(__file__).with_name("head.safetensors")
# Raise it with any change to the code that can change a verdict: cached verdicts are keyed by VERSION.
_READING = 3
VERSION = f"{_READING}-{sha256(HEAD.read_bytes()).hexdigest()[:12]}-{ENCODER_COMMIT[:8]}"
