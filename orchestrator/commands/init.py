"""`init`: a short job for a model and a data file, going by the file's columns."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from orchestrator.data.columns import first_of, folded, is_missing, listed
from orchestrator.data.layouts import Layouts
from orchestrator.data.rows import Cells
from orchestrator.data.sources import open_source
from orchestrator.data.tally import Tally
from orchestrator.spec.errors import DataError, JobError, did_you_mean
from orchestrator.spec.job import Job
from orchestrator.spec.paths import anchor_unless_hub_id
from orchestrator.spec.sources import SourceSpec, anchor_sources
from orchestrator.spec.task import DATA_KEYS
from orchestrator.spec.yaml_text import parse
from orchestrator.tasks.prepare import preflight

_ROWS_LOOKED_AT = 2000
_FEWEST_ROWS_TO_HOLD_OUT, _FEWEST_EVAL_ROWS = 40, 10
_QUESTIONS = ("question", "query", "problem", "prompt", "instruction", "input", "source", "article", "document")
_ANSWERS = ("answer", "response", "solution", "completion", "output", "target", "summary")
_CONTEXTS = (
    *("system", "system_prompt", "context", "passage", "paragraph", "story", "title", "schema", "table"),
    *("instruction", "input", "article", "document"),
)
_OPTION = re.compile(r"((option|choice)[ _]?)?[a-e]")
_BESIDE_A_TEXT = ("subject", "headline", "question", "text_pair", "hypothesis")
_NUMBERING = {"id", "idx", "uid", "uuid", "index", "unnamed"}
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment")
_ABOUT_THE_LABEL = {*_LABELS, "target", "explanation", "rationale", "reason", "justification"}
_FEWEST_ROWS_OF_A_CATEGORY = 3


class _Guessable(Layouts):
    """Lets a table's reader find the header and the delimiter by the columns that suggest a task."""

    def can_read(self, names: Sequence[str]) -> bool:
        return any(_guesses([name.strip() for name in names]))


def write_first_job(model: str, data: str, task: str | None, file: Path) -> Job:
    if task not in (None, *DATA_KEYS):
        raise JobError(f"--task: there is no '{task}'. {did_you_mean(str(task), DATA_KEYS)}")
    if os.path.lexists(file):
        raise JobError(f"{file} exists, and is left as it is. Name a new file with --to.")
    spec = SourceSpec(**anchor_sources(data, Path.cwd()))
    source = open_source(spec, _Guessable("columns", {}), seed=0, role="train")
    with source.naming_rows():
        rows = list(islice(source.all_rows(Tally()), _ROWS_LOOKED_AT))
    names = list(rows[0].cells) if rows else []
    guesses = _guesses(names, [row.cells for row in rows])
    guess = next((guess for guess in guesses if task in (None, guess[0])), None)
    if not guess:
        for_task = f" for {task}" if task else ""
        raise DataError(
            f"{source.name} has {listed(names)}, which does not tell how to read it{for_task}. "
            "Name its columns prompt and completion, or text and label; or write data.prompt and the like yourself, as "
            "in docs/data.md."
        )
    model, data = (_from(file, path) for path in (anchor_unless_hub_id(model, Path.cwd()), spec.path))
    text = _text(*guess, model, data, len(rows), file)
    job = Job._of_file(parse(text, str(file)), file)
    preflight(job)
    _require_model(job)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")
    except OSError as error:
        raise JobError(f"cannot write {file}: {error.strerror}. Name another file with --to.") from None
    return job


def _guesses(names: list[str], rows: Sequence[Cells] = ()) -> Iterator[tuple[str, dict[str, str]]]:
    """Tasks that these columns suit, the likeliest first, each with its keys of `data`."""
    question, answer, label = first_of(names, *_QUESTIONS), first_of(names, *_ANSWERS), _label_column(names)
    filled = [name for name in names if not any(is_missing(row.get(name)) for row in rows)]
    contexts = [name for name in names if folded(name) in _CONTEXTS and name not in (question, answer)]
    # Dolly's columns can be read without templates, but templates show the user what is done with them.
    is_dolly = first_of(names, "response") and not first_of(names, "output", "completion", "messages", "conversations")
    shows_templates = is_dolly and set(contexts) <= set(filled)
    for task in ("dpo", "multiple_choice") if shows_templates else ("dpo", "multiple_choice", "sft"):
        if Layouts(task, {}).can_read(names):
            yield task, {}
    # A context that only some rows have is read too: a null is then an error, where leaving it out would be none.
    contexts = [name for name in contexts if name in filled or any(row.get(name) for row in rows)]
    given = "".join(f"{name.capitalize()}: {{{name}}}\n" for name in contexts)
    if question and (choices := first_of(names, "choices", "options")) and (right := label or answer):
        prompt = f"{given}Question: {{{question}}}\nAnswer:"
        yield "multiple_choice", {"prompt": prompt, "choices": choices, "label": right}
    options = "".join(f"{name}: {{{name}}}\n" for name in names if _OPTION.fullmatch(folded(name)))
    if question and answer:
        prompt = f"{given}{question.capitalize()}: {{{question}}}\n{options}{answer.capitalize()}:"
        yield "sft", {"prompt": prompt, "completion": f" {{{answer}}}"}
    if label and (texts := _inputs_of_classifier(names, label, rows)):
        yield "classification", {"text": "\n".join(f"{{{name}}}" for name in texts), "label": label}
    if Layouts("text", {}).can_read(names):
        yield "text", {}


def _label_column(names: list[str]) -> str | None:
    """One of the usual names or, beside a text, a name that ends in one, such as `airline_sentiment`."""
    if label := first_of(names, *_LABELS):
        return label
    if not first_of(names, "text"):
        return None
    return next((name for name in names if folded(name).rpartition("_")[2] in ("label", "sentiment", "intent")), None)


def _inputs_of_classifier(names: list[str], label: str, rows: Sequence[Cells]) -> list[str]:
    """The columns of text, without those that give the label away or only number the rows."""
    columns = []
    for name in names:
        is_mostly_empty = 2 * sum(is_missing(row.get(name)) for row in rows) > len(rows)
        if not (name == label or _words(name) & _NUMBERING or set(name) & set("{}") or is_mostly_empty):
            columns.append(name)
    unlike_label = [name for name in columns if folded(name) == "text" or not _tells_the_label(name, label, rows)]
    texts = [name for name in unlike_label if not _words(name) & {*_ABOUT_THE_LABEL, folded(label)}]
    texts = texts or unlike_label or columns[:1]
    if first_of(texts, "text"):
        return [name for name in texts if folded(name) in ("text", *_CONTEXTS, *_BESIDE_A_TEXT)]
    prose = [name for name in texts if any(re.search(r"[^\W\d_]", str(row.get(name) or "")) for row in rows)]
    return prose or texts


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def _tells_the_label(name: str, label: str, rows: Sequence[Cells]) -> bool:
    """Whether the column is the label in other words, or a finer category from which the label follows."""
    pairs = {(repr(row.get(name)), repr(row.get(label))) for row in rows}
    values, labels = {value for value, _ in pairs}, {value for _, value in pairs}
    if len(values) < len(pairs):  # some value goes with two labels
        return False
    is_finer = len(labels) > 1 and _FEWEST_ROWS_OF_A_CATEGORY * len(values) <= len(rows)
    return is_finer or len(values) == len(labels) < len(rows)


def _from(file: Path, path: Any) -> str:
    """As the job file must name it."""
    folder = file.absolute().parent
    return f"./{Path(path).relative_to(folder)}" if Path(path).is_relative_to(folder) else str(path)


def _text(task: str, keys: dict[str, str], model: str, data: str, rows: int, file: Path) -> str:
    share = round(max(0.05, _FEWEST_EVAL_ROWS / max(rows, 1)), 2)
    # Lines of a text become fewer blocks.
    evaluates = rows >= (_ROWS_LOOKED_AT if task == "text" else _FEWEST_ROWS_TO_HOLD_OUT)
    evaluation = f"eval: {share}" if evaluates else "# eval: 0.1"
    samples = ""
    if evaluates and task != "text":
        samples = "output:\n  eval_generate: 3   # answers that are shown before and after\n"
    layout = "".join(f"  {key}: {_quoted(value)}\n" for key, value in keys.items())
    length = "blocks have 512" if task == "text" else "nothing is cut that the model can hold"
    guessed = "  # Guessed from the columns; {name} stands for a column.\n" if keys else ""
    return f"""\
# orchestrator check shows what is learned, plan whether it fits, and run trains. docs/job-keys.md has every key.
task: {task}
model:
  path: {_quoted(model)}
adapter: {{type: lora, rank: 16}}   # without this line, all weights train
data:
  train: {_quoted(data)}
  {evaluation}   # the share that is held out, or a file
{guessed}{layout}  # max_length: 1024   # tokens; left out, {length}
train:
  batch_size: 16   # over all workers; how it is split is planned for you
  # epochs: 1   # the default; or steps: N
{samples}"""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _require_model(job: Job) -> None:
    from orchestrator.models.loading import weightless_model
    from orchestrator.runtime.identity import with_settled

    labelled = job.with_labels(["a", "b"] if job.task.type == "classification" else None).with_defaults()
    weightless_model(with_settled(labelled, "fp32", None))
