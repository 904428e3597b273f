"""Writing into a user's folder: a file is replaced only if we wrote it and it has not changed since.

A report's folder has a hidden list of the digests of its files. A lone page or picture ends with its own digest.
Files from releases that kept no digests are recognised by how they start and end.
"""

import errno
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

PAGE = "report.html"
REPORT_FILES = ("results.csv", "claims.json", "tables.tex", "report.md", PAGE)
WRITTEN = ".refusal-bench-files"

_SVG = rb"<\?xml [^\n]*\n<!DOCTYPE svg .*</svg>\n"
_UNLISTED = {
    "results.csv": rb"run_id,suite,model,experiment,method,dataset,variant,metric,value,ci_low,.*\r\n",
    "claims.json": rb'\[\]\n|\[\n  \{\n    "run_id": "\w+",\n    "model": [^\n]*\n    "claim": .*\n\]\n',
    "tables.tex": rb"% The tables need the booktabs and graphicx packages\.\n.*\\end\{document\}\n",
    "report.md": rb"# How [^\n]* refuses?\n.*\n## All runs\n.*(instruments\.|\||</details>)\n",
    "figure-*.svg": _SVG,
    "figure-*.pdf": rb"%PDF.*%%EOF\n",
    "explanation-????????-????????.svg": _SVG,
    "*": rb"\s*<!DOCTYPE html>\n.*<title>(refusal-bench inspect|How [^\n]* refuses?)</title>.*</html>\n?",
}
_TOGETHER_SECONDS = 1


class NotOursError(OSError):
    """A file that would be replaced is the user's."""


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(content: bytes) -> bytes:
    return f"\n<!-- refusal-bench {hashlib.sha256(content).hexdigest()} -->\n".encode()


def _is_sealed(path: Path) -> bool:
    content, length = path.read_bytes(), len(_seal(b""))
    return content[-length:] == _seal(content[:-length])


def write_alone(path: Path, content: bytes) -> None:
    """Write one HTML or SVG file, and nothing beside it."""
    Folder(path.parent).check([path.name])
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".writing-") as staging:
        (staged := Path(staging, path.name)).write_bytes(content + _seal(content))
        staged.replace(path)


def _looks_ours(path: Path) -> bool:
    pattern = next(pattern for names, pattern in _UNLISTED.items() if path.match(names))
    return path.is_file() and bool(re.fullmatch(pattern, path.read_bytes(), re.DOTALL))


class Folder:
    """A folder that we may share with the user. Files are named by their path inside it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._digests: dict[str, set[str]] = {}
        if (path / WRITTEN).is_file():
            for line in (path / WRITTEN).read_bytes().splitlines():
                digest, _, name = os.fsdecode(line).partition("  ")
                self._digests.setdefault(name, set()).add(digest)

    def may_replace(self, name: str) -> bool:
        """Return whether that file is absent, or is one that we wrote and the user has not changed."""
        path = self.path / name
        if not os.path.lexists(path):
            return True
        if path.is_symlink() or not path.is_file():
            return False
        if name in self._digests:
            return _digest(path) in self._digests[name] or _is_sealed(path)
        if path.stat().st_size == 0 or _is_sealed(path):
            return True
        return _looks_ours(path) and self._came_with_its_report(name)

    def _came_with_its_report(self, name: str) -> bool:
        """Return whether an unlisted file of a report is no newer than the others, which were written with it."""
        if name not in REPORT_FILES and "/" not in name:
            return True
        others = [self.path / other for other in REPORT_FILES if other != name and other not in self._digests]
        times = [path.stat().st_mtime for path in others if _looks_ours(path)]
        return bool(times) and (self.path / name).stat().st_mtime - min(times) <= _TOGETHER_SECONDS

    def check(self, names: Iterable[str]) -> None:
        """Raise an OSError if these files could not be written. Nothing is created."""
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise NotADirectoryError(errno.ENOTDIR, "a file is in the way")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if theirs := [str(self.path / name) for name in names if not self.may_replace(name)]:
            raise NotOursError(", ".join(theirs))

    def write(self, files: Mapping[str, Iterable[bytes]], remove: Iterable[str] = ()) -> None:
        """Write every file in full before any takes its place. Then `remove` those others that are ours."""
        self.check(files)
        outdated = [name for name in remove if name not in files and self.may_replace(name)]
        for name in files:
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=self.path, prefix=".writing-") as staging:
            staged = {name: Path(staging, Path(name).name) for name in files}
            for name, path in staged.items():
                with path.open("wb") as file:
                    file.writelines(files[name])
            self._list({name: _digest(path) for name, path in staged.items()})
            for name, path in staged.items():
                path.replace(self.path / name)
        for name in outdated:
            (self.path / name).unlink(missing_ok=True)

    def _list(self, digests: Mapping[str, str]) -> None:
        """Append to the list of digests. Earlier lines stay, so that an interrupted write leaves every file listed."""
        with (self.path / WRITTEN).open("ab") as file:
            for name, digest in digests.items():
                if digest not in self._digests.setdefault(name, set()):
                    self._digests[name].add(digest)
                    file.write(os.fsencode(f"{digest}  {name}\n"))
