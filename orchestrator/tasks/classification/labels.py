"""Settling `task.labels` from the training data."""

from collections.abc import Iterator, Sequence
from difflib import get_close_matches

from orchestrator.data.cache import Cache, Entry
from orchestrator.data.columns import listed
from orchestrator.data.encoding import encode_source, in_this_process
from orchestrator.data.notices import no_rows
from orchestrator.data.rows import shown
from orchestrator.data.sources import Source
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import DataError
from orchestrator.spec.events import Listener
from orchestrator.spec.job import Job
from orchestrator.spec.task_keys import ClassificationKeys
from orchestrator.tasks.classification.encoder import LABEL_IDS, LabelCensus, spelling_of

_NO_VALUE = {"n/a", "#n/a", "nan", "null", "?", "#ref!", "#value!"}
_RARE = 20  # a label with so many times fewer rows than one that is spelled nearly alike may be a slip for it
_LEAST_LIKENESS = 0.85
_MOST_SUSPECTS_NAMED = 20


def find_labels(job: Job, sources: Sequence[Source], cache: Cache, emit: Listener) -> list[str]:
    """Reads all training rows, and returns their labels in the order of the head's outputs."""
    places: dict[str, str] = {}
    found = Tally()
    for source in sources:
        tally = encode_source(source, LabelCensus(), cache, in_this_process, emit).tally
        if not tally.counts["rows"]:
            raise no_rows(source)
        found.add(tally)
        places = {label: source.describe(place) for label, place in tally.label_places.items()} | places
    first_spelt: dict[str, str] = {}
    for label, place in places.items():
        other = first_spelt.setdefault(spelling_of(label), label)
        if other != label:
            raise DataError(
                f"the labels {shown(other)} ({places[other]}) and {shown(label)} ({place}) differ only in case or "
                f"spaces. Spell them alike, or join them with data.label_map: {{{shown(label)}: {shown(other)}}}."
            )
    if job.task.read(ClassificationKeys).multi_label:
        _require_rows_that_differ(found)
    elif len(places) == 1:
        raise _single_class(*places.popitem())
    return _in_order(set(places), job)


def unlearned_labels(labels: list[str], sources: Sequence[Source], train: Entry, cache: Cache) -> Iterator[str]:
    """Words a warning for the labels that no example has once rows have been dropped and held out."""
    trained: set[int] = set()
    has_one_label = True
    for batch in cache.batches(train):
        has_one_label = LABEL_IDS not in batch.schema.names
        numbers = batch["label"] if has_one_label else batch[LABEL_IDS].flatten()
        trained.update(numbers.unique().to_pylist())
    if has_one_label and len(trained) == 1:
        raise _single_class(labels[trained.pop()], ", ".join(source.name for source in sources))
    if unseen := [label for number, label in enumerate(labels) if number not in trained]:
        yield f"No training row has the labels {listed(unseen)}, so they are not learned."


def likely_mistakes(sources: Sequence[Source], tallies: Sequence[Tally]) -> Iterator[str]:
    """Words a warning for the classes that look like typing errors, missing values or a table's total."""
    rows = Tally.sum(tallies).labels
    places: dict[str, str] = {}
    for source, tally in zip(sources, tallies, strict=True):
        places = {label: source.describe(place) for label, place in tally.label_places.items()} | places
    largest = max(rows.values(), default=0)
    suspects: list[str] = []
    for label, count in rows.items():
        is_alone = count == 1 < largest
        if not is_alone and count * _RARE > largest and spelling_of(label) not in _NO_VALUE:
            continue
        nearest = []
        if len(suspects) < _MOST_SUSPECTS_NAMED and not label.isdecimal():
            fewest_rows = 2 if is_alone else _RARE * count
            commoner = [other for other in rows if rows[other] >= fewest_rows]
            nearest = get_close_matches(label, commoner, 1, _LEAST_LIKENESS)
        if is_alone or nearest or spelling_of(label) in _NO_VALUE:
            amount = "one row" if count == 1 else f"{count:,} rows"
            guess = f", perhaps {shown(nearest[0])}" if nearest else ""
            suspects.append(f"{shown(label)} ({amount}: {places[label]}{guess})")
    if suspects:
        named = ", ".join(suspects[:_MOST_SUSPECTS_NAMED])
        if len(suspects) > _MOST_SUSPECTS_NAMED:
            named += f" and {len(suspects) - _MOST_SUSPECTS_NAMED:,} more"
        yield (
            f"These labels are likely mistakes, and each becomes a class of its own: {named}. Correct or remove such "
            "rows, or rename their labels with data.label_map."
        )


def _require_rows_that_differ(found: Tally) -> None:
    if len(found.labels) < 2 or min(found.labels.values()) == found.counts["rows"]:
        labels = f"only the labels {listed(found.labels)}" if found.labels else "no labels"
        raise DataError(
            f"the training rows have {labels}, and multi_label needs two or more, in which rows differ. Check "
            "data.label. If [0, 1] means that a row has the second label and not the first, write [false, true]."
        )


def _single_class(label: str, place: str) -> DataError:
    return DataError(
        f"every training row has the label {shown(label)} ({place}), and a classifier needs two or more. "
        "Check data.label. If the file is sorted by label and has a limit, add sample: true."
    )


def _in_order(found: set[str], job: Job) -> list[str]:
    """Takes the order of a head that is there already, or of `data.label_map`. Otherwise it sorts them."""
    from orchestrator.models.config import load_config
    from orchestrator.models.heads import labels_in
    from orchestrator.models.trained_adapter import stored_labels

    of_adapter = stored_labels(job.adapter.path) if job.adapter and job.adapter.path else None
    for known in (of_adapter, labels_in(load_config(job.model).to_dict())):
        if known and found <= set(known):
            return known
    mapped = list(dict.fromkeys(map(str, (job.data.label_map or {}).values())))
    if found == set(mapped):
        return mapped
    if all(label.removeprefix("-").isdecimal() for label in found):
        return sorted(found, key=int)
    return sorted(found)
