"""Revisions and gated models, on a stand-in for the hub that listens on this machine."""

import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

import pytest
import transformers

from opquant import QuantizationError
from opquant.llm import _hub
from tests.cli import models

REVISION, COMMIT = "refs/pr/7", "7" * 40
HINT = "Access to this model is restricted. Please log in."
COMMANDS = """
import contextlib, io, json, sys
from opquant.cli import main
for line in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        status = main(line.split())
    print(json.dumps([status, out.getvalue(), err.getvalue()]))
"""


def hub_of(root):
    """Its repositories are the folders in `root`, and have only `REVISION`. The one called "gated" refuses everyone."""

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            route = r"(/api/models)?/org/(\w+)(?:/(resolve|revision|tree)/([^/]+)/?(.*))?"
            if not (parts := re.match(route, urlsplit(self.path).path)):
                self.answer(404, {})
                return
            is_api, name, action, revision, file = parts.groups()
            if name == "gated":
                self.answer(401, {"X-Error-Code": "GatedRepo", "X-Error-Message": HINT})
            elif action and unquote(revision) not in (REVISION, COMMIT):
                self.answer(404, {"X-Error-Code": "RevisionNotFound"})
            elif is_api and not file:
                self.answer(
                    200, {}, json.dumps([] if action == "tree" else {"id": f"org/{name}", "sha": COMMIT}).encode()
                )
            elif (root / name / file).is_file():
                data = (root / name / file).read_bytes()
                self.answer(200, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}, data)
            else:
                self.answer(404, {"X-Error-Code": "EntryNotFound"})

        do_HEAD = do_GET

        def answer(self, status, headers, data=b""):
            self.send_response(status)
            for header in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(data)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(data if self.command == "GET" else b"")

        def log_message(self, *args):
            pass

    return http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)


@pytest.mark.long
def test_every_file_comes_from_the_revision_and_a_refusal_keeps_the_hub_s_hint(tmp_path):
    models.write_data(tmp_path)
    models.embedder(tmp_path / "hub/embedder", {"pooling_mode": "mean"})
    models.classifier(tmp_path / "hub/timm")
    models.saved(tmp_path / "hub/llama", transformers.LlamaForCausalLM(models.llama_config()), models.bare_tokenizer())
    pinned, target = f"--revision {REVISION}", "--target xnnpack"
    expected = {
        f"quantize org/embedder lines.txt {target} --effort low -o saved {pinned}": (0, "returns sentence_embedding"),
        f"check org/timm {target} {pinned}": (0, "org/timm@"),
        f"llm org/llama lines.txt --effort low --context 32 -o llama {pinned}": (0, "Wrote llama"),
        f"generate llama org/llama good --json {pinned}": (0, '"text"'),
        f"evaluate org/llama llama lines.txt {pinned}": (0, "against float"),
        f"check org/embedder {target} --revision other": (2, "Name another revision"),
        f"check org/gated {target}": (2, HINT),
        f"check hf-hub:org/gated {target}": (2, HINT),
        "llm org/gated -o gated.pte": (2, HINT),
        "generate llama org/gated good": (2, "hf auth login"),
    }
    with hub_of(tmp_path / "hub") as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {name: value for name, value in os.environ.items() if not re.match("(?i)HF_|.*_proxy", name)}
        own |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        command = [sys.executable, "-c", COMMANDS, *expected]
        done = subprocess.run(command, cwd=tmp_path, env=own, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 0, done.stderr
    for (line, (wanted, text)), answer in zip(expected.items(), done.stdout.splitlines(), strict=True):
        status, out, err = json.loads(answer)
        assert status == wanted and text in (err if status else out), (line, out, err)


@pytest.mark.parametrize("name", ["gpt2", "org/model-1.5", "org/model/q4.gguf"])
def test_a_name_carries_its_revision(name):
    assert _hub.place_of(_hub.pinned(name, REVISION)) == (name, REVISION)
    with pytest.raises(QuantizationError, match="one revision"):
        _hub.pinned(_hub.pinned(name, "v1"), "v2")


def test_a_folder_with_an_at_sign_is_no_revision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model@2").mkdir()
    assert _hub.place_of("model@2") == ("model@2", None)
