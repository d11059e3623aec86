"""The hub's refusals, from a server on loopback."""

import http.server
import threading

import pytest
from huggingface_hub import constants

from support.commands import command


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "GatedRepo", "is gated. Accept its terms"),
        (404, "RepoNotFound", "isn't on the Hugging Face hub"),
        (404, "RevisionNotFound", "has no revision 'v2'"),
        (403, "Other", "can't be fetched"),
    ],
)
def test_a_model_that_cannot_be_had_exits_2_by_name(tmp_path, monkeypatch, status, code, message):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        said = command("sample", "hf:owner/model@v2", status=2).stderr
        server.shutdown()
    assert "hf:owner/model@v2" in said and message in said and len(said.splitlines()) <= 2
