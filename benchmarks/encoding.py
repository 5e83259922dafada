"""Time and peak memory of encoding, at several sizes, beside `datasets.map` with the same tokenizer and cores.

    python benchmarks/encoding.py [--rows 100000 1000000] [--model openai-community/gpt2]

Each case runs in a fresh process, and is timed from the JSONL file to Arrow files, without imports.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

_TEXT = (
    "the a of and to in is was for on with how many much does each has buys sells apples pencils tickets dollars "
    "minutes students garden Natalia Weng Betty altogether remaining twice half 3 12 48 250 1,000 = + / ? . café 😀"
)
WORDS = _TEXT.split()


class Measure(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    tokens: int


def write_rows(path: Path, count: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            prompt, completion = (" ".join(draw.choices(WORDS, k=draw.randint(5, 45))) for _ in range(2))
            file.write(json.dumps({"prompt": f"Question {index}: {prompt}\nAnswer:", "completion": f" {completion}"}))
            file.write("\n")


def with_orchestrator(model: str, data: Path, is_second_start: bool = False) -> Callable[[], int]:
    import pandas  # noqa: F401 (pyarrow would import it once the clock runs)

    import orchestrator.models.config  # noqa: F401
    from orchestrator import Job
    from orchestrator.tasks.prepare import prepare

    job = Job(task="sft", model={"path": model}, data={"train": data}, output={"path": data.with_name("run")})

    def encode() -> int:
        events: list[Any] = []
        tokens = prepare(job, events.append).mixture.train.tokens
        assert any(getattr(event, "title", "").startswith("Encoding") for event in events) != is_second_start
        return tokens

    return encode


def with_datasets(model: str, data: Path, processes: int | None) -> Callable[[], int]:
    """The same ids and masks. One process lets the tokenizer use all cores; several take one core each."""
    os.environ["TOKENIZERS_PARALLELISM"] = str(processes is None).lower()
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()

    def encode() -> int:
        tokenizer = AutoTokenizer.from_pretrained(model)

        def examples(rows: dict[str, list[str]]) -> dict[str, list[Any]]:
            texts = [prompt + completion for prompt, completion in zip(rows["prompt"], rows["completion"], strict=True)]
            encoded = tokenizer(texts, return_attention_mask=False)
            ids = [[*each, tokenizer.eos_token_id] for each in encoded.input_ids]
            starts = [encoded.char_to_token(index, len(prompt)) for index, prompt in enumerate(rows["prompt"])]
            trained = [[False] * start + [True] * (len(each) - start) for each, start in zip(ids, starts, strict=True)]
            return {"input_ids": ids, "trained": trained, "length": list(map(len, ids))}

        with tempfile.TemporaryDirectory(dir=data.parent) as cache:
            rows = datasets.Dataset.from_json(str(data), cache_dir=cache)
            mapped = rows.map(examples, batched=True, num_proc=processes, remove_columns=rows.column_names)
            return int(mapped.data["length"].to_numpy().sum())

    return encode


def measure(case: Callable[..., Callable[[], int]], model: str, data: Path) -> Measure:
    def usage() -> list[resource.struct_rusage]:
        return [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]

    def cpu_seconds() -> float:
        return sum(each.ru_utime + each.ru_stime for each in usage())

    encode = case(model, data)
    began, cpu_before = time.perf_counter(), cpu_seconds()
    tokens = encode()
    peak_bytes = max(each.ru_maxrss for each in usage()) * 1024
    return Measure(time.perf_counter() - began, cpu_seconds() - cpu_before, peak_bytes, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--compare-up-to", type=int, default=10**6, metavar="ROWS", help="most rows for datasets.map")
    parser.add_argument("--model", default="openai-community/gpt2")
    arguments = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    cases = {
        "orchestrator": with_orchestrator,
        "orchestrator, second start": partial(with_orchestrator, is_second_start=True),
    }
    rivals = {
        "datasets.map": partial(with_datasets, processes=None),
        f"datasets.map, num_proc={cores}": partial(with_datasets, processes=cores),
    }
    print(f"{arguments.model}, {cores} cores\n")
    print("| Rows | Case | Seconds | CPU seconds | Peak MiB | Tokens |\n|---|---|---|---|---|---|")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(data := Path(folder, "rows.jsonl"), count)
            for name, case in (cases | (rivals if count <= arguments.compare_up_to else {})).items():
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, cpu, peak, tokens = pool.submit(measure, case, arguments.model, data).result()
                print(
                    f"| {count:,} | {name} | {seconds:.1f} | {cpu:.1f} | {peak / 2**20:,.0f} | {tokens:,} |", flush=True
                )


if __name__ == "__main__":
    main()
