"""Turns a job's data into Arrow shards, or finds them in the cache."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.data.cache import Cache, Entry, cache_path
from orchestrator.data.encoding import ChunkMap, Encoder, encode_source, in_this_process
from orchestrator.data.examples import EncodedData, PromptForm
from orchestrator.data.layouts import Layouts
from orchestrator.data.layouts.supervised import ALPACA
from orchestrator.data.mixing import Mixture, mix
from orchestrator.data.notices import no_rows, notices, refuse_bad_answers, refuse_media, require_usable
from orchestrator.data.repeats import Repeats, duplicates, origins_in, overlap
from orchestrator.data.sources import Source, open_source
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import DataError, JobError, MissingEmbeddingsError
from orchestrator.spec.events import Event, Listener, Notice, Phase
from orchestrator.spec.goals import goal_of
from orchestrator.spec.job import Job
from orchestrator.spec.sources import COMPRESSIONS, FORMATS, InMemory, SourceSpec
from orchestrator.tasks.definition import definition_of
from orchestrator.tasks.encoders import ModelInputs, tokenizer_for
from orchestrator.tasks.encoders.advice import warnings_for
from orchestrator.tasks.encoders.chat.templates import jinja_text
from orchestrator.tasks.encoders.limits import length_limit

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_ROWS_IN_PREFLIGHT = 20


class EncodedSource(NamedTuple):
    source: Source
    entry: Entry


@dataclass(frozen=True)
class Prepared:
    """The encoded data, with all that `check` tells about it."""

    tokenizer: "PreTrainedTokenizerBase"
    cache: Cache
    train_parts: list[EncodedSource]
    eval_parts: dict[str, EncodedSource]
    mixture: Mixture
    labels: list[str] | None
    max_length: int | None
    """The length at which examples are cut, if there is one."""
    duplicates: int
    overlaps: dict[str, Repeats]
    """For each evaluation set, its rows that are trained on as well."""
    notices: list[Notice]

    @property
    def evals(self) -> dict[str, Entry]:
        if self.mixture.held_out:
            return {"eval": self.mixture.held_out}
        return {name: part.entry for name, part in self.eval_parts.items()}

    @property
    def data(self) -> EncodedData:
        """What the workers need of it."""
        evals = {name: self.cache.encoded_set(entry) for name, entry in self.evals.items()}
        also_trained = {name: seen.examples for name, seen in self.overlaps.items() if seen.rows}
        return EncodedData(self.cache.encoded_set(self.mixture.train), evals, _form_of(self.train_parts), also_trained)


class Encoding:
    """A job's way from sources to entries of the cache."""

    def __init__(
        self,
        job: Job,
        emit: Listener,
        chunk_map: ChunkMap = in_this_process,
        format_1: bool = False,
        predicts: bool = False,
    ) -> None:
        """With `format_1`, the examples are those that a run of format 1 began with. With `predicts`, they are those
        of `predict`."""
        emit(Phase(title="Loading the tokenizer"))
        from orchestrator.models.config import load_config  # takes seconds, which a bad job is spared

        self.config = load_config(job.model)
        self.tokenizer = tokenizer_for(job)
        self.format_1 = format_1
        self.has_template = bool(self.tokenizer.chat_template)
        self.inputs = ModelInputs(self.tokenizer, self.config, format_1)
        self.inputs.limits.require_room_for(self.tokenizer)
        definition = definition_of(job.task_kind)
        self.encoder: Encoder = (definition.prediction_encoder if predicts else definition.encoder)(job, self.inputs)
        self.cache = Cache(cache_path(job))
        self._chunk_map = chunk_map
        self._emit = emit

    def part(self, source: Source) -> EncodedSource:
        self._emit(Phase(title=f"Reading {source.short_name}"))
        entry = encode_source(source, self.encoder, self.cache, self._chunk_map, self._emit)
        if entry.tally.counts["chats"] and entry.tally.counts["bare"] and not self.format_1:
            return self.as_chats(EncodedSource(source, entry), "some of its rows")
        require_usable(source, entry)
        if not self.format_1:
            refuse_bad_answers(source, entry)
            refuse_media(source, entry)
        for notice in notices(source, entry):
            self._emit(notice)
        return EncodedSource(source, entry)

    def as_chats(self, part: EncodedSource, because_of: str) -> EncodedSource:
        """Encodes a source again if it has plain prompts and answers, which are to take the form of other rows."""
        if not part.entry.tally.counts["bare"] or self.format_1:
            return part
        source = part.source
        message = f"{because_of} are chats, so its plain prompts and answers are put into the chat template too"
        self._emit(Notice(message=f"{source.short_name}: {message}."))
        source.layouts = replace(source.layouts, as_chats=True)
        return self.part(source)


def preflight_keys(job: Job) -> None:
    """Refuses keys that do not go with the task, without reading any data."""
    kind = job.task_kind
    definition_of(kind).check_job(job)
    if job.output.eval_generate and not kind.has_expected_answers:
        raise JobError(f"output.eval_generate needs prompts and answers, which the {kind.name} task lacks. Remove it.")
    goal_of(job)
    if foreign := job.data.keys_foreign_to(job.task):
        raise JobError(f"data.{foreign[0]} does not apply to the {job.task.type} task. Remove it, or change the task.")
    if job.data.chat_template:
        jinja_text(job.data.chat_template)


def preflight(job: Job) -> None:
    """Refuses at once what can be seen without a tokenizer: in the job, the listing of files and the first rows."""
    preflight_keys(job)
    for source in (*train_sources(job), *eval_sources(job).values()):
        read_first_rows(source)


def read_first_rows(source: Source) -> None:
    if not source.is_quick:
        return
    with source.naming_rows():
        most = min(_ROWS_IN_PREFLIGHT, source.spec.limit or _ROWS_IN_PREFLIGHT)
        rows = source.all_rows(Tally()) if source.spec.sample else source.rows(Tally())
        if not source.layouts.records(list(islice(rows, most)), Tally()):
            raise no_rows(source)


def with_keys_from_data(job: Job, emit: Listener) -> Job:
    """Fills in the task's keys that come from the training data, such as a classifier's labels."""
    return definition_of(job.task_kind).settle(job, lambda: train_sources(job), emit)


def encode(
    job: Job, emit: Listener, *, chunk_map: ChunkMap = in_this_process, trained_on: str | None = None
) -> EncodedData:
    return prepare(job, emit, chunk_map=chunk_map, trained_on=trained_on).data


def prepare_for_training(
    job: Job, emit: Listener, *, chunk_map: ChunkMap = in_this_process, trained_on: str | None = None
) -> tuple[Job, Prepared]:
    """Is like `prepare`, but where the data needs tokens past the embeddings, it gives a job that adds their rows."""
    try:
        return job, prepare(job, emit, chunk_map=chunk_map, trained_on=trained_on)
    except MissingEmbeddingsError:
        tokenizer = tokenizer_for(job)
        if "vocab_size" in job.model.config or not _extends_own_tokenizer(tokenizer, job):
            raise
    job = job.with_vocabulary_size(len(tokenizer))
    message = f"The tokenizer has more tokens than the model, which gets new rows for them: {len(tokenizer):,} in all."
    notice = Notice(message=message)
    emit(notice)
    prepared = prepare(job, emit, chunk_map=chunk_map, trained_on=trained_on)
    return job, replace(prepared, notices=[notice, *prepared.notices])


def _extends_own_tokenizer(tokenizer: "PreTrainedTokenizerBase", job: Job) -> bool:
    """With any other tokenizer, the model's trained rows would stand for the wrong tokens."""
    from orchestrator.models.config import load_tokenizer

    try:
        own = load_tokenizer(job.model.model_copy(update={"tokenizer": None, "new_tokens": None}))
    except JobError:  # it has none to compare with
        return True
    return own.get_vocab().items() - own.get_added_vocab().items() <= tokenizer.get_vocab().items()


def prepare(
    job: Job, emit: Listener, *, chunk_map: ChunkMap = in_this_process, trained_on: str | None = None
) -> Prepared:
    """Encodes the data, and tells `emit` all that is found in it.

    `chunk_map` says where chunks of rows are encoded: a launcher can spread them over its cluster.
    `trained_on` is the digest of a stored run's training data. If the rules of format 1 give that data and today's do
    not, those rules are used, so that the run goes on with its own examples and its own split.
    """
    preflight(job)
    job = with_keys_from_data(job, emit)
    if trained_on is None:
        return _prepared(job, emit, chunk_map, format_1=False)

    def without_notices(event: Event) -> None:
        if not isinstance(event, Notice):
            emit(event)

    for format_1 in (False, True):
        with suppress(DataError):
            prepared = _prepared(job, without_notices, chunk_map, format_1)
            if prepared.mixture.train.digest == trained_on:
                for notice in prepared.notices:
                    emit(notice)
                return prepared
    return _prepared(job, emit, chunk_map, format_1=False)


def _prepared(job: Job, listener: Listener, chunk_map: ChunkMap, format_1: bool) -> Prepared:
    found: list[Notice] = []

    def emit(event: Event) -> None:
        if event in found:  # a source that is read again in another form says most things twice
            return
        if isinstance(event, Notice):
            found.append(event)
        listener(event)

    encoding = Encoding(job, emit, chunk_map, format_1)
    train, cache = train_sources(job, encoding.has_template), encoding.cache
    # The smaller first, so that their faults come first.
    eval_parts = {name: encoding.part(source) for name, source in eval_sources(job, encoding.has_template).items()}
    train_parts = [encoding.part(source) for source in train]
    tally = Tally.sum(part.entry.tally for part in train_parts)
    if tally.counts["chats"] and not tally.counts["bare"]:  # a model that sees only chats is evaluated on chats
        eval_parts = {name: encoding.as_chats(part, "the training rows") for name, part in eval_parts.items()}
    entries = [part.entry for part in train_parts]
    has_classes = bool(job.task.labels) and job.task_kind.output == "label"
    mixture = mix(entries, job.data, encoding.encoder, cache, has_classes, format_1)
    if train[0].spec.weight:
        shares = (f"{n:,} from {source.short_name}" for source, n in zip(train, mixture.examples, strict=True))
        emit(Notice(message=f"An epoch has {mixture.train.examples:,} examples: {', '.join(shares)}."))
    tallies = [entry.tally for entry in entries]
    for warning in definition_of(job.task_kind).review(job, train, tallies, mixture.train, cache):
        emit(Notice(message=warning, warning=True))
    for warning in warnings_for(job, encoding.tokenizer, encoding.config, tally):
        emit(Notice(message=warning, warning=True))
    read = origins_in(entries, cache)
    repeated = duplicates(read, train)
    if repeated.rows:
        emit(Notice(message=f"Training rows that repeat an earlier one: {repeated}."))
    overlaps = {name: overlap(part.entry, part.source, read, cache) for name, part in eval_parts.items()}
    if mixture.held_out:
        overlaps = {"eval": Repeats(0, [])}
    if mixture.held_out and format_1 and repeated.rows:  # only that split leaves duplicates on both sides
        trained = origins_in([mixture.train], cache)
        overlaps = {"eval": overlap(mixture.held_out, None, trained, cache)}
    for name, seen in overlaps.items():
        if seen.rows:
            message = f"Rows of '{name}' that are also trained on: {seen}. They make its scores look too good."
            emit(Notice(message=message, warning=True))
    return Prepared(
        tokenizer=encoding.tokenizer,
        cache=cache,
        train_parts=train_parts,
        eval_parts=eval_parts,
        mixture=mixture,
        labels=job.task.labels,
        max_length=length_limit(job, encoding.config),
        duplicates=repeated.rows,
        overlaps=overlaps,
        notices=found,
    )


def _form_of(train_parts: list[EncodedSource]) -> PromptForm:
    first = train_parts[0].entry.tally
    if first.counts["chats"]:
        return "chat"
    return "alpaca" if ALPACA in first.layouts else "plain"


def opened_source(job: Job, spec: SourceSpec, role: str, has_chat_template: bool) -> Source:
    keys = spec.layout_keys() or job.data.layout_keys()
    layouts = Layouts(
        definition_of(job.task_kind).layout_for(job), keys, has_chat_template, as_chats=job.data.asks_for_chats
    )
    return open_source(spec, layouts, job.data.seed or 0, role)


def train_sources(job: Job, has_chat_template: bool = False) -> list[Source]:
    return [opened_source(job, spec, "train", has_chat_template) for spec in job.data.train_sources]


def eval_sources(job: Job, has_chat_template: bool = False) -> dict[str, Source]:
    evals = [opened_source(job, spec, "eval", has_chat_template) for spec in job.data.eval_sources]
    names = ["eval"] if len(evals) == 1 and not evals[0].spec.name else list(map(_set_name, evals))
    if shared := [name for name, times in Counter(names).items() if times > 1]:
        raise JobError(f"data.eval has two sets called '{shared[0]}'. Name each, as in {{path: ..., name: math}}.")
    return dict(zip(names, evals, strict=True))


def _set_name(source: Source) -> str:
    name = source.short_name
    if source.spec.name:
        return name
    if isinstance(source.spec.path, InMemory):
        return "eval"
    for extension in (*COMPRESSIONS, *FORMATS):
        name = name.removesuffix(extension)
    return "-".join(filter(None, (name, source.spec.subset, source.spec.split)))
