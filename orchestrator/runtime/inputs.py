"""`inputs/` in the run folder: what `eval` and `predict` need, whatever becomes of the user's files."""

import io

import numpy as np
from pydantic import BaseModel

from orchestrator.data.examples import EncodedSet
from orchestrator.data.repeats import origins_in
from orchestrator.spec.paths import joined
from orchestrator.storage.formats import Stored
from orchestrator.storage.location import Location
from orchestrator.storage.run_folder import RunFolder, read_if_there
from orchestrator.tasks.prepare import Prepared

_MANIFEST = "inputs.json"
_TOKENIZER = "tokenizer"
_TRAINED_ROWS = "trained-rows.npy"


class KeptSet(BaseModel):
    digest: str
    shards: list[str]
    """The names of its Arrow files."""
    also_trained: list[int]
    """The examples that the run trains on as well."""


class Manifest(Stored):
    """It is written last, so the files that it stands for are whole."""

    train_data: str
    evals: dict[str, KeptSet]


class Inputs:
    """It reads and writes the folder. A run that the first release finished has none, and so no `manifest`."""

    def __init__(self, folder: RunFolder) -> None:
        self._place = folder.inputs
        self._path = joined(folder.location.root, folder.inputs.name)
        self.manifest = read_if_there(Manifest, self._place / _MANIFEST)
        self.tokenizer = self._place / _TOKENIZER

    def keep(self, prepared: Prepared) -> None:
        from orchestrator.models.saving import staged_into

        data = prepared.data
        evals = {}
        sources: dict[str, str] = {}
        for name, encoded in data.evals.items():
            shards = [f"eval-{encoded.digest[:16]}-{number:05d}.arrow" for number in range(len(encoded.shards))]
            sources |= dict(zip(shards, encoded.shards, strict=True))
            also_trained = list(data.also_trained.get(name, ()))
            evals[name] = KeptSet(digest=encoded.digest, shards=shards, also_trained=also_trained)
        manifest = Manifest(train_data=data.train.digest, evals=evals)
        with staged_into(self.tokenizer) as scratch:
            prepared.tokenizer.save_pretrained(scratch)
        if manifest == self.manifest:
            return
        for shard, source in sources.items():
            (self._place / shard).copy_from(Location(source))
        hashes = np.unique(origins_in([prepared.mixture.train], prepared.cache)["hash"])
        content = io.BytesIO()
        np.save(content, hashes)
        (self._place / _TRAINED_ROWS).write(content.getvalue())
        manifest.write(self._place / _MANIFEST)
        self.manifest = manifest
        for file in self._place.children():
            if file.name.endswith(".arrow") and file.name not in sources:
                file.remove()

    def encoded_set(self, kept: KeptSet) -> EncodedSet:
        return EncodedSet(tuple(joined(self._path, shard) for shard in kept.shards), kept.digest)

    def trained_rows(self) -> np.ndarray:
        """Gives the hash of each training row's text, in the form that `overlap` takes."""
        hashes = np.load(io.BytesIO((self._place / _TRAINED_ROWS).read()), allow_pickle=False)
        return hashes.view([("hash", hashes.dtype)])
