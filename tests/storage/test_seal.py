"""A manifest's seal outlives changes to the classes that read it."""

import pytest

from orchestrator.spec.events import Progress, StateFile
from orchestrator.storage import checkpoints
from orchestrator.storage.checkpoints import Checkpoints, DamagedCheckpointError, Manifest
from orchestrator.storage.location import Location

# As the first release wrote it, but for the white space.
FORMAT_1 = """{
  "format": 1,
  "progress": {"step": 3, "updates": 2, "skips_in_a_row": 0, "loss_scale": 65536.0, "steady_steps": 1},
  "files": [
    {"name": "rank-0-part-0-0a1b2c3d.safetensors", "size": 0, "sha256": "e3b0", "slices": {"größe.weight": [4, 12]}}
  ],
  "sha256": "d47b7fa2cd3734f126c2f2c37ca1b21032ffbc1d50ef238a6d1ae272a3bb452a"
}"""


class LaterProgress(Progress):
    added: int = 7


class LaterStateFile(StateFile):
    added: str = "new"


class LaterManifest(Manifest):
    progress: LaterProgress
    files: list[LaterStateFile]


def opened(folder, text):
    stored = Checkpoints(Location(str(folder)))
    (stored.folder(3) / "checkpoint.json").write(text)
    return stored.open(3, lambda folder, files: [])


def test_a_new_field_leaves_older_checkpoints_whole(tmp_path, monkeypatch):
    assert opened(tmp_path, FORMAT_1).manifest.progress.updates == 2
    monkeypatch.setattr(checkpoints, "Manifest", LaterManifest)
    manifest = opened(tmp_path, FORMAT_1).manifest
    assert (manifest.progress.added, manifest.files[0].added) == (7, "new")


@pytest.mark.parametrize(("old", "new"), [('"updates": 2', '"updates": 3'), ("[4, 12]", "[5, 12]"), ("files", "x")])
def test_an_altered_manifest_is_refused(tmp_path, old, new):
    with pytest.raises(DamagedCheckpointError, match="was altered"):
        opened(tmp_path, FORMAT_1.replace(old, new))
