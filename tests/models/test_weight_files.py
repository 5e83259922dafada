"""Single tensors from torch's own files."""

import zipfile

import psutil
import pytest
import torch

from orchestrator import JobError
from orchestrator.models.weight_files import stored_tensors


def tensors():
    whole = torch.arange(60.0).view(6, 10)
    views = {"whole": whole, "tied": whole, "turned": whole.T, "part": whole[2:5, 1::3], "none": whole[:0]}
    others = {"number": torch.tensor(3), "half": whole.bfloat16(), "spread": torch.ones(1).expand(4)}
    return views | others | {"parameter": torch.nn.Parameter(whole + 1)}


def packed_anew(path, compression):
    with zipfile.ZipFile(path) as old:
        records = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", compression) as new:
        for name, content in records.items():
            new.writestr(name, content)


@pytest.mark.parametrize("form", ["usual", "before 2020", zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_every_tensor_is_read_as_it_was_saved(tmp_path, form):
    path = tmp_path / "pytorch_model.bin"
    torch.save(tensors(), path, _use_new_zipfile_serialization=form != "before 2020")
    if isinstance(form, int):
        packed_anew(path, form)
    torch.testing.assert_close({name: read() for name, read in stored_tensors(path).items()}, tensors(), rtol=0, atol=0)


def test_a_file_larger_than_the_machines_memory_is_read(tmp_path):
    """The file is sparse, so it takes no disk."""
    path, gibibytes = tmp_path / "pytorch_model.bin", (psutil.virtual_memory().total + psutil.swap_memory().total) >> 30
    with torch.serialization.skip_data():
        torch.save({str(it): torch.empty(2**28) for it in range(gibibytes + 2)} | {"last": torch.empty(5)}, path)
    assert path.stat().st_size > gibibytes << 30
    assert stored_tensors(path)["last"]().tolist() == [0] * 5


def test_a_file_that_is_cut_short_is_called_damaged(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    torch.save(tensors(), path)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(JobError, match="is damaged"):
        stored_tensors(path)
