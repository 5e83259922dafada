"""Models that cannot be had, against a small stand-in for the hub."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orchestrator import JobError
from orchestrator.models.config import load_config, load_tokenizer, pinned_revision
from orchestrator.spec.model import ModelSpec

_ASK = """
import sys
from orchestrator.models.config import JobError, ModelSpec, pinned_revision
for name in sys.argv[1:]:
    try:
        pinned_revision(ModelSpec(path=name))
    except JobError as error:
        print(error)
"""


class _Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        gated = self.path.startswith("/org/gated/")
        self.send_response(403 if gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        self.end_headers()

    do_GET = do_HEAD


def test_a_gated_and_an_unknown_model_each_get_their_remedy(tmp_path):
    with HTTPServer(("127.0.0.1", 0), _Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-c", _ASK, "org/gated", "org/unknown"]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
        hub.shutdown()
    gated, unknown = done.stdout.splitlines()
    assert "org/gated is gated" in gated and "HF_TOKEN" in gated
    assert "'org/unknown' is neither a folder nor a model" in unknown


def test_a_hub_model_is_pinned_to_a_commit():
    commit = pinned_revision(ModelSpec(path="distilbert/distilgpt2"))
    assert len(commit) == 40
    assert load_config(ModelSpec(path="distilbert/distilgpt2", revision=commit)).n_layer == 6


def test_code_that_comes_with_a_model_does_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "unheard", "auto_map": {"AutoConfig": "own.Config"}})
    )
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(JobError, match=r"model\.trust_remote_code"):
        load_config(ModelSpec(path=str(tmp_path)))
    assert not (tmp_path / "ran").exists()


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(JobError, match=r"model\.tokenizer"):
        load_tokenizer(ModelSpec(path=str(tmp_path)))


def test_a_value_of_the_wrong_type_in_the_config_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "hidden_size": "64"}))
    with pytest.raises(JobError, match=r"model\.path: the config\.json .* 'hidden_size' expected int"):
        load_config(ModelSpec(path=str(tmp_path)))
