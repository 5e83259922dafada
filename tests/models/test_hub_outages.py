"""A hub that is overloaded for longer than its client waits costs only time: no wrong advice, and no other file."""

import errno
import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from orchestrator import RunError
from orchestrator.spec.hub import outlasting_the_hub
from tests.support.hub import hub_of

FAILURES = 20  # the client gives up after 7
TEMPLATE = "{{ messages[0].content }}"
TROUBLES = {
    "org/config": ("config.json", 503),
    "org/weights": ("model.safetensors", 503),
    "org/limited": ("model.safetensors", 429),
    "org/template": ("chat_template.jinja", 502),
    "org/settings": ("generation_config.json", 429),
}

_FETCH = """
import json, sys, time
from orchestrator.models.config import ModelSpec, load_config, load_tokenizer, pinned_revision
from orchestrator.models.weight_files import fetch_weight_files, generation_settings
from orchestrator.cluster.library_logs import logging_to
from orchestrator.spec import errors, events, hub

time.sleep = lambda seconds: None
for name in sys.argv[1:]:
    hub.WAIT_SECONDS, heard = 0 if name == "org/never" else 600, []
    try:
        with logging_to(heard.append):
            spec = ModelSpec(path=name, revision=pinned_revision(ModelSpec(path=name)))
            load_config(spec)
            found = [fetch_weight_files(spec)[0].name, load_tokenizer(spec).chat_template, generation_settings(spec)]
    except errors.OrchestratorError as error:
        found = str(error)
    print(json.dumps([name, [found, [it.message for it in heard if isinstance(it, events.Notice)]]]))

from orchestrator.cluster.ray.inspection import _why_hub_is_out_of_reach as why
print(json.dumps(["inspected", [repr(why(ModelSpec(path=name))) for name in ("org/never", "org/private")]]))
"""


@pytest.fixture(scope="module")
def fetched(tiny_model, tmp_path_factory):
    """For each repository, what was found and what the user was told."""
    folder = shutil.copytree(tiny_model(), tmp_path_factory.mktemp("hub") / "model")
    (folder / "pytorch_model.bin").write_text("other weights")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    failed = Counter()

    def trouble(repository, name):
        if repository == "org/never":
            return 429
        if repository == "org/private":
            return 401
        file, status = TROUBLES.get(repository, (None, None))
        failed[repository] += name == file
        return status if name == file and failed[repository] <= FAILURES else None

    with hub_of(folder, folder.with_name("home"), trouble) as variables:
        command = [sys.executable, "-c", _FETCH, *TROUBLES, "org/never"]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("repository", TROUBLES)
def test_the_right_files_come_after_a_wait_that_is_told(fetched, repository):
    found, (notice,) = fetched[repository]
    assert found == ["model.safetensors", TEMPLATE, {"top_k": 3}]
    assert f"({TROUBLES[repository][1]})" in notice


def test_a_hub_that_stays_overloaded_is_named(fetched):
    assert "limits the rate of requests (429)" in fetched["org/never"][0]


def test_a_node_that_joins_is_not_refused_for_an_overloaded_hub(fetched):
    overloaded, private = fetched["inspected"]
    assert overloaded == "None" and "401" in private


def test_a_full_disk_is_named_at_once():
    def download():
        raise OSError("as transformers words it") from OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(RunError, match=r"the disk is full.*HF_HOME"):
        outlasting_the_hub(download, was_reached=True)
