"""Short ways from a file or some rows to cells, records and examples."""

import json
from dataclasses import dataclass

from orchestrator import Job
from orchestrator.commands.check import check
from orchestrator.data.examples import EncodedData, Examples
from orchestrator.data.layouts import Layouts
from orchestrator.data.sources import open_source
from orchestrator.data.tally import Tally
from orchestrator.spec.events import Notice, Phase, ignore
from orchestrator.spec.sources import SourceSpec
from orchestrator.spec.task_kinds import TASK_KINDS
from orchestrator.tasks.definition import definition_of
from orchestrator.tasks.prepare import encode

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAN = "google/flan-t5-small"

PAIRS = [
    {"prompt": "Café, or tea?", "completion": "no"},
    {"prompt": 'two\nlines; "quoted"', "completion": "NA"},
    {"prompt": "吾輩は猫である 👩‍💻", "completion": "007"},
]


def numbered(count, tag="q"):
    return [{"prompt": f"{tag}{index}=", "completion": f"a{index}"} for index in range(count)]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def written(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = jsonl(content) if isinstance(content, list) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def source_of(path, task="sft", role="train", seed=0, has_chat_template=False, **keys):
    spec = SourceSpec(path=str(path) if hasattr(path, "parent") else path, **keys)
    return open_source(
        spec, Layouts(definition_of(TASK_KINDS[task]).layout, spec.layout_keys(), has_chat_template), seed, role
    )


def rows_of(path, tally=None, **keys):
    source = source_of(path, **keys)
    with source.naming_rows():
        return list(source.rows(tally or Tally()))


def cells_of(path, tally=None, **keys):
    return [row.cells for row in rows_of(path, tally, **keys)]


def records_of(path, **keys):
    source = source_of(path, **keys)
    with source.naming_rows():
        return source.layouts.records(list(source.rows(Tally())), Tally())


def job_for(model, folder, train, task="sft", **data):
    output = {"path": str(folder / "runs" / "run")}
    return Job(task=task, model={"path": str(model)}, data={"train": train, **data}, output=output)


@dataclass
class Encoded:
    data: EncodedData
    events: list

    def examples(self, name=None):
        examples = Examples((self.data.evals[name] if name else self.data.train).shards)
        return [{key: array.tolist() for key, array in examples[index].items()} for index in range(len(examples))]

    @property
    def notices(self):
        return "\n".join(event.message for event in self.events if isinstance(event, Notice))

    @property
    def was_encoded(self):
        return any(isinstance(event, Phase) and event.title.startswith("Encoding") for event in self.events)


def marked(job):
    """The text of each example that `check` shows, with its trained tokens in ⟦ ⟧."""
    examples = check(job, ignore, examples=100).shown_examples
    return ["".join(f"⟦{it.text}⟧" if it.trained else it.text for it in example.segments) for example in examples]


def encoded(job, **options):
    events = []
    return Encoded(encode(job, events.append, **options), events)
