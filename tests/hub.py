"""A stand-in for the Hugging Face Hub on a loopback port, which the real client talks to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_ROUTES = (
    r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/(?P<kind>revision|tree)/(?P<revision>[^/]+))?/?",
    r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.silent:
            hub.closing.wait()
            return
        status, headers, body = hub.answer(path)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def _sha(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    """A `silent` one takes connections and never answers. `gated` holds repositories, and `lost` file names.

    An `unlisted` one has no listings by commit, like some mirrors.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.requests, self.gated, self.lost = {}, [], set(), set()
        self.silent, self.unlisted, self.closing = False, False, threading.Event()

    def publish(self, repo, folder):
        """Commits the folder's files to main, and gives the commit."""
        files = {str(p.relative_to(folder)): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()}
        commit = _sha(repr(files).encode())
        self.repos.setdefault(repo, {}).update(dict.fromkeys(("main", commit), (commit, files)))
        return commit

    def answer(self, path):
        asked = next((match.groupdict() for route in _ROUTES if (match := re.fullmatch(route, path))), {})
        if asked.get("repo") not in self.repos:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if not (found := self.repos[asked["repo"]].get(asked["revision"] or "main")):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = found
        if name := asked.get("name"):
            if asked["repo"] in self.gated:
                return 403, {"X-Error-Code": "GatedRepo"}, b""
            if name not in files or name in self.lost:
                return 400 if name in files else 404, {"X-Error-Code": "EntryNotFound"}, b""
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{_sha(files[name])}"'}, files[name]
        listing = [{"type": "file", "path": n, "size": len(c), "oid": _sha(c)} for n, c in files.items()]
        if self.unlisted and (asked["kind"], asked["revision"]) == ("tree", commit):
            return 404, {}, b""
        content = listing if asked["kind"] == "tree" else {"id": asked["repo"], "sha": commit}
        return 200, {}, json.dumps(content).encode()


@contextmanager
def serving(monkeypatch, cache):
    """Points the client at a new stand-in, with an empty `cache` and no token."""
    from huggingface_hub import constants, hf_api

    from refusal_bench.benchmark.models import checkpoint

    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
            checkpoint._hub_base.cache_clear()
