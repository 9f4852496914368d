"""Fetching a configuration, from a stand-in for the hub on this machine."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from forerun.formats.hf.configuration import find_configuration

huggingface_hub = pytest.importorskip("huggingface_hub")

CONFIGURATION = json.dumps({"model_type": "gpt2"}).encode()
REFUSALS = {"gated": (401, "GatedRepo"), "unknown": (404, "RepoNotFound"), "gguf": (404, "EntryNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        status, error = REFUSALS.get(self.path.split("/")[2], (200, ""))
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": "a" * 40, "ETag": '"b"'}
        for name, value in (headers | {"Content-Length": len(CONFIGURATION)}).items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONFIGURATION)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path, "token": False}
        monkeypatch.setattr(
            huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **here)
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_only_the_configuration_is_fetched_and_only_once(hub):
    assert find_configuration("org/model") == {"model_type": "gpt2"}
    assert set(hub.asked) == {"/org/model/resolve/main/config.json"}
    hub.asked.clear()
    assert (find_configuration("org/model"), hub.asked) == ({"model_type": "gpt2"}, [])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("org/gated", "accept its terms on the hub"),
        ("org/unknown", "no such model for you: check the name"),
        ("org/gguf", "it has no config.json"),
        ("../missing/folder", "neither a folder nor a name"),
    ],
)
def test_a_model_that_cannot_be_had_says_what_to_do(cli, hub, name, message):
    assert message in cli("predict", f"hf:{name}").error


def test_no_network_says_what_to_do(cli, hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    error = cli("predict", "hf:org/other").error
    assert "cannot be reached" in error
    assert "hf:FOLDER" in error
