"""Downloads from a small stand-in for the hub, on loopback, which can be silent or busy."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api

from tokenwire._common import hub
from tokenwire._common.checkpoint import locate
from tokenwire.errors import SetupError

COMMIT = "a" * 40
NEEDED = ["1_Pooling/config.json", "additional_chat_templates/rag.jinja", "config.json", "tokenizer.json"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
FILES = [*NEEDED, *SHARDS, "evals/results.json", "checkpoint-9/config.json", "consolidated.safetensors", "README.md"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        if server.silent:
            server.released.wait(30)
        if server.statuses:
            return self.reply(server.statuses.pop(0), b"{}")
        if "/resolve/" in path:
            return self.reply(200, b"{}", ETag=hashlib.sha1(path.encode()).hexdigest())
        if "/tree/" in path:
            return self.reply(
                200, json.dumps([{"type": "file", "path": f, "size": 2, "oid": "0"} for f in FILES]).encode()
            )
        info = {"id": "org/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
        return self.reply(200, json.dumps(info).encode())

    do_HEAD = do_GET

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.silent, server.statuses, server.released = False, [], threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "_RETRY_DELAYS", (0, 0, 0))
        monkeypatch.setattr(hub, "_SECONDS_WHEN_CACHED", 0.2)
        yield server
        server.released.set()
        server.shutdown()
    hub.download.cache_clear()


def start(**options):
    """The files that a new process would find."""
    hub.download.cache_clear()
    folder = locate("org/name", **options)
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_only_the_needed_files_are_fetched_even_with_no_index(server):
    assert start() == NEEDED
    assert start(weights=True) == sorted(NEEDED + SHARDS)


def test_a_busy_hub_is_asked_again_and_then_named(server):
    server.statuses = [503] * 4
    with pytest.raises(SetupError, match=r"could not be fetched.*503"):
        start()
    server.statuses = [429, 503]
    assert start() == NEEDED and not server.statuses


@pytest.mark.parametrize("trouble", [{"silent": True}, {"statuses": [429] * 9}, {"statuses": [503] * 9}], ids=str)
def test_a_cached_model_starts_while_the_hub_is_down(server, trouble, caplog):
    cached = start(weights=True)
    vars(server).update(trouble)
    assert start(weights=True) == cached
    assert "the cached copy is used" in caplog.text


def test_a_gguf_model_is_fetched_by_its_type_and_then_found_in_the_cache(server, monkeypatch):
    parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    monkeypatch.setitem(globals(), "FILES", [*parts, "m-Q4_K_M.gguf", "README.md"])
    first = locate("org/name:q8_0", weights=True)
    assert sorted(first.parents[1].rglob("*.gguf")) == [first.parents[1] / name for name in parts]
    with pytest.raises(SetupError, match=r"of the type Q3_K\. .* it has .*m-Q4_K_M\.gguf"):
        locate("org/name:Q3_K", weights=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(f"org/name/{parts[1]}", weights=True) == first
