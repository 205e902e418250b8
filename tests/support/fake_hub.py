"""A stand-in for the Hugging Face Hub on loopback, with faults that a test can switch on."""

import hashlib
import json
import os
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from tests.support.paths import with_built_kernels


@dataclass
class Repo:
    commit: str
    files: dict[str, bytes]
    refusal: tuple[int, str] | None = None  # status and error code for its files; the listing stays public


@dataclass
class FakeHub:
    repos: dict[str, Repo] = field(default_factory=dict)
    bytes_per_reply: int | None = None  # weights stop after this much
    stall: bool = False  # and then the connection hangs, instead of dropping
    honours_ranges: bool = True
    damages_weights: bool = False
    damages_file: str | None = None
    hiccups: int = 0  # this many requests get a 503
    limited: str | None = None  # the first GET of a path with this ending gets a 429
    limit_headers: dict[str, str] = field(default_factory=dict)
    requests: list[str] = field(default_factory=list)
    downloads: list[tuple[str, int]] = field(default_factory=list)  # file name, first byte

    def __post_init__(self):
        self.stopped = threading.Event()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, source, folder):
        name, _, commit = source.partition("@")
        files = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }
        self.repos[name] = Repo(commit or "a" * 40, files)
        return self.repos[name]

    def environment(self, folder):
        """For a process that knows no other Hub, and keeps its files under `folder`."""
        return os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server.server_port}",
            "HOME": str(folder),
            "OLLAMA_MODELS": "",
            "HF_HOME": str(folder / "hf"),
            "CLOVER_HOME": with_built_kernels(folder / "home"),
            "HF_HUB_CACHE": str(folder / "hf" / "hub"),
            **dict.fromkeys(("HF_TOKEN", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"), ""),
            **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1"),
        }

    def stop(self):
        self.stopped.set()
        self.server.shutdown()
        self.server.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.hiccups:
            hub.hiccups -= 1
            return self.reply(503, {})
        if hub.limited and path.endswith(hub.limited) and self.command == "GET":
            hub.limited = None
            return self.reply(429, hub.limit_headers)
        listing = re.fullmatch(r"/api/models/(?P<repo>.+)/revision/(?P<revision>.+)", path)
        file = re.fullmatch(r"/(?P<cdn>cdn/)?(?P<repo>.+)/resolve/(?P<revision>\w+)/(?P<name>.+)", path)
        match = listing or file
        if not match or not (repo := hub.repos.get(match["repo"])):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if match["revision"] not in ("main", repo.commit):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            info = {
                "id": match["repo"],
                "sha": repo.commit,
                "siblings": [{"rfilename": n} for n in repo.files],
            }
            return self.reply(200, {}, json.dumps(info).encode())
        if repo.refusal:
            status, cause = repo.refusal
            return self.reply(status, {"X-Error-Code": cause, "X-Error-Message": cause})
        data, large = repo.files[file["name"]], file["name"].endswith((".safetensors", ".gguf"))
        if large and not file["cdn"]:  # as on the Hub, large files come from another address
            headers = {
                "Location": f"http://127.0.0.1:{self.server.server_port}/cdn{path}",
                "X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"',
                "X-Linked-Size": len(data),
                "X-Repo-Commit": repo.commit,
            }
            return self.reply(302, headers)
        digest = (
            hashlib.sha256(data) if large else hashlib.sha1(b"blob %d\0" % len(data) + data)
        ).hexdigest()
        headers = {"ETag": f'"{digest}"', "X-Repo-Commit": repo.commit}
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.honours_ranges else 0
        if self.command == "GET":
            hub.downloads.append((file["name"], start))
        if (large and hub.damages_weights) or file["name"] == hub.damages_file:
            data = data[::-1]
        return self.reply(
            206 if start else 200, headers, data[start:], hub.bytes_per_reply if large else None
        )

    do_HEAD = do_GET

    def reply(self, status, headers, body=b"", limit=None):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            stall = self.server.hub.stall
            self.wfile.write(body[:limit])
            if limit is not None and stall:
                self.server.hub.stopped.wait()

    def log_message(self, *_):
        pass
