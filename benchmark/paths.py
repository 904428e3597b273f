"""Reading a name that a user gave as a path."""

from pathlib import Path


def as_path(name: str) -> Path:
    """Only `~` alone or a leading `~/` is the home folder, so that a file may be named `~draft.csv`."""
    return Path(name).expanduser() if f"{name}/".startswith("~/") else Path(name)
