"""The chat model under study: its files, its template, passes through it, and its safety tune."""

import os

# Otherwise transformers downloads compiled kernels from the Hub and runs them in place of a model's own code.
os.environ.setdefault("USE_HUB_KERNELS", "NO")
