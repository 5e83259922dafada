"""Hugging Face data sets: on the hub, cloned from it, or saved with `save_to_disk`."""

from functools import partial
from pathlib import Path
from typing import Any

from orchestrator.data.rows import printable
from orchestrator.spec.errors import DataError, JobError, RunError
from orchestrator.spec.sources import SourceSpec, is_hub_id

_USUAL_SPLITS = {"train": ("train",), "eval": ("validation", "test")}


def is_saved_dataset(path: str) -> bool:
    folder = Path(path)
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return is_one_split or (folder / "dataset_dict.json").is_file()


def load_split(spec: SourceSpec, role: str) -> Any:
    """Returns the `datasets.Dataset` that `spec` names. `role` is `train` or `eval`."""
    import datasets
    from datasets.arrow_reader import ReadInstruction

    splits = _load(spec)
    if isinstance(splits, datasets.Dataset):
        splits = {str(splits.split or "train").partition("[")[0]: splits}
    wanted = spec.split or next((name for name in _USUAL_SPLITS[role] if name in splits), None)
    if wanted is None and len(splits) == 1 and is_saved_dataset(str(spec.path)):
        wanted = next(iter(splits))
    choices = printable(", ".join(splits))
    if wanted is None:
        raise JobError(f"{spec.path} has no {' or '.join(_USUAL_SPLITS[role])} split. Set split to one of: {choices}.")
    try:
        slices = ReadInstruction.from_spec(wanted).to_absolute({name: len(rows) for name, rows in splits.items()})
    except ValueError:
        raise JobError(
            f"{spec.path} has no split {wanted!r}. Choose from: {choices}. A slice has whole numbers of rows or "
            "of percent, as in train[:500] or train[:1%]."
        ) from None
    parts = [splits[part.splitname].select(range(part.from_, part.to)) for part in slices if part.from_ < part.to]
    if not parts:
        raise DataError(f"{spec.path}: the split {wanted!r} has no rows. Take a larger slice.")
    return datasets.concatenate_datasets(parts)


def _load(spec: SourceSpec) -> Any:
    import datasets

    from orchestrator.spec.hub import outlasting_the_hub

    path = str(spec.path)
    try:
        if is_saved_dataset(path):
            return datasets.load_from_disk(path)
        load = partial(datasets.load_dataset, path, spec.subset, revision=spec.revision)
        if is_hub_id(path):
            return outlasting_the_hub(load, was_reached=False)
        return load()
    except RunError:
        raise
    except Exception as error:  # the library, the hub's client and each format's reader have their own classes
        reason = printable(" ".join(str(error.__cause__ or error).split()))[:400]
        if is_hub_id(path) and isinstance(error, OSError):
            raise DataError(
                f"'{path}' is neither a file or folder nor a data set that can be reached on the Hugging Face hub "
                f"({reason}). Check the spelling and the network; for a private or gated data set, set HF_TOKEN."
            ) from None
        raise DataError(f"{path} cannot be loaded as a Hugging Face data set: {reason}") from None
