"""A stand-in for the Hugging Face hub on the loopback interface, for the real client."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        match = re.fullmatch(r"(/api/models)?/(\w+/\w+)(?:/(tree|resolve)/\w+/?(.*))?", path)
        if not match or not (repo := self.server.root / match[2]).is_dir():
            self.reply(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif match[3] == "resolve" and repo.name == "gated":
            self.reply(401, b"", {"X-Error-Code": "GatedRepo"})
        elif match[3] == "resolve":
            data = (repo / match[4]).read_bytes()
            self.server.asked.add(match[4])
            self.reply(200, data, {"ETag": hashlib.sha1(data).hexdigest(), "X-Repo-Commit": COMMIT})
        elif match[3] == "tree":
            entries = [
                {
                    "type": "file",
                    "path": str(f.relative_to(repo)),
                    "size": f.stat().st_size,
                    "oid": "",
                }
                for f in repo.rglob("*.*")
            ]
            self.reply(200, json.dumps(entries).encode(), {})
        else:
            self.reply(200, json.dumps({"id": match[2], "sha": COMMIT}).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, data, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def stand_in_hub(tmp_path, monkeypatch):
    """Its repositories are the folders in `root`, and `asked` has the files that were fetched."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.root, server.asked = tmp_path / "hub", set()
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    url = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    yield server
    switch_off(server)


def switch_off(hub):
    hub.shutdown()
    hub.server_close()
