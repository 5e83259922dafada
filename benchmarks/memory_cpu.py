"""Predicted against measured memory, in real runs on the CPU: python -m benchmarks.memory_cpu [WORD ...]

Each case is a whole run in fresh processes (loading, rehearsal, evaluation, steps, a checkpoint, saving), under a cap
that it does not reach. Only cases whose names hold all the words are run.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator import Job, Plan
from orchestrator.cluster.probe import describe_node
from orchestrator.data.batches import most_micro_batches
from orchestrator.data.examples import Examples
from orchestrator.engine.assignment import Assignment
from orchestrator.planner.forecast import Forecaster
from orchestrator.spec.events import ModelSaved, ignore
from orchestrator.spec.hardware import Hardware
from orchestrator.spec.units import MIB
from orchestrator.tasks.prepare import encode, with_labels
from tests.support.ranks import train_all
from tests.support.tasks import FOCAL_LOSS
from tests.support.tiny import save_model, write_rows

_CAP = "2GiB"
# Imported once, and not by each rank of each case.
_PRELOADED = [
    "tests.support.ranks",
    "orchestrator.engine.backends.zero",
    "pandas",
]
_LLAMA_HEADS = {"num_attention_heads": 6, "head_dim": 64, "tie_word_embeddings": False}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 8, "vocab_size": 4096} | _LLAMA_HEADS,
    "llama-7": {"hidden_size": 640, "intermediate_size": 2560, "num_hidden_layers": 7, "vocab_size": 5003}
    | _LLAMA_HEADS
    | {"num_attention_heads": 10, "num_key_value_heads": 10},
    "t5-wide": {"d_model": 512, "d_ff": 2048, "d_kv": 64, "num_layers": 2, "vocab_size": 32128, "dropout_rate": 0.1},
    "gpt2": {"n_embd": 320, "n_layer": 6, "n_head": 5, "vocab_size": 16384, "attn_pdrop": 0.1, "resid_pdrop": 0.1},
    "t5": {"d_model": 320, "d_ff": 768, "d_kv": 64, "num_layers": 5, "vocab_size": 4096, "dropout_rate": 0.1},
    "mamba": {"hidden_size": 256, "num_hidden_layers": 6, "vocab_size": 4096, "state_size": 16},
    "mamba2": {"hidden_size": 256, "num_hidden_layers": 6, "vocab_size": 4096, "state_size": 64, "num_heads": 32},
    "hgrn_bit": {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "vocab_size": 8192},
    "bert": {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "hidden_dropout_prob": 0.1},
}
METHODS: dict[str, dict[str, Any]] = {
    "full": {},
    "lora": {"adapter": "lora"},
    "dora": {"adapter": "dora"},
    "ia3": {"adapter": "ia3"},
    "adafactor": {"train.optimizer": "adafactor"},
    "nf4": {"adapter": "lora", "model.quantization": "nf4"},
}


class Case(NamedTuple):
    model: str
    method: str
    zero: int
    workers: int
    rows: int
    """In a micro-batch."""
    length: int
    accumulation: int = 1
    recompute: float = 0.0
    precision: str = "fp32"
    offload: str = "none"
    task: str = "sft"
    packing: bool = False
    prefetch: bool = True
    keep_gathered: float = 0.0

    @property
    def steps(self) -> int:
        """ZeRO-3 prefetches only after two equal passes, and a wide head's buffers grow with each new shape."""
        return 3 if self.zero == 3 or MODELS[self.model].get("vocab_size", 0) > 8192 else 1

    @property
    def family(self) -> str:
        return self.model.partition("-")[0]

    @property
    def name(self) -> str:
        used = {
            f"recompute {self.recompute:g}": self.recompute,
            "offload": self.offload != "none",
            "packed": self.packing,
            "no prefetch": not self.prefetch,
            f"kept {self.keep_gathered:g}": self.keep_gathered,
        }
        options = [option for option, is_used in used.items() if is_used]
        split = f"{self.rows}×{self.accumulation}×{self.workers}"
        job = f"{self.model} {self.method} {self.precision}" + f" {self.task}" * (self.task != "sft")
        return ", ".join([job, f"zero {self.zero}", split, f"{self.length} tokens", *options])


CASES = [
    Case("llama-7", "lora", 3, 2, 2, 24),
    Case("t5-wide", "lora", 0, 1, 4, 320, recompute=1),
    Case("llama", "full", 3, 2, 1, 128, prefetch=False),
    Case("llama", "full", 3, 2, 1, 128, accumulation=2, keep_gathered=0.5),
    Case("llama", "lora", 3, 3, 1, 128, recompute=1, keep_gathered=1),
    Case("llama", "lora", 3, 2, 1, 128, keep_gathered=1),
    Case("gpt2", "full", 3, 2, 1, 128, keep_gathered=0.5),
    Case("gpt2", "full", 3, 2, 2, 256, keep_gathered=1),
    Case("llama", "full", 0, 1, 2, 256),
    Case("llama", "full", 0, 1, 1, 256, accumulation=2),
    Case("llama", "full", 0, 1, 2, 256, recompute=0.5),
    Case("llama", "full", 0, 2, 1, 128),
    Case("llama", "full", 1, 2, 2, 256),
    Case("llama", "full", 1, 3, 1, 64, accumulation=2),
    Case("llama", "full", 2, 2, 1, 256, accumulation=2),
    Case("llama", "full", 2, 3, 1, 128, recompute=1),
    Case("llama", "full", 3, 1, 1, 256),
    Case("llama", "full", 3, 2, 2, 256),
    Case("llama", "full", 3, 3, 1, 128, recompute=1),
    Case("llama", "full", 3, 2, 1, 128, offload="cpu"),
    Case("llama", "full", 1, 1, 1, 128, offload="cpu"),
    Case("llama", "full", 0, 1, 1, 16, accumulation=2, precision="bf16"),
    Case("llama", "full", 2, 2, 1, 16, precision="bf16"),
    Case("llama", "full", 3, 2, 1, 16, precision="fp16"),
    Case("llama", "lora", 0, 1, 4, 256),
    Case("llama", "lora", 0, 1, 4, 256, recompute=1),
    Case("llama", "lora", 2, 2, 2, 256),
    Case("llama", "lora", 3, 2, 2, 256, recompute=0.5),
    Case("llama", "dora", 0, 1, 2, 256),
    Case("llama", "nf4", 0, 1, 4, 256),
    Case("llama", "nf4", 3, 2, 2, 256),
    Case("gpt2", "full", 0, 1, 2, 256),
    Case("gpt2", "full", 0, 1, 1, 512, recompute=1),
    Case("gpt2", "full", 1, 2, 1, 256),
    Case("gpt2", "full", 2, 2, 1, 256),
    Case("gpt2", "full", 3, 3, 1, 128, accumulation=2),
    Case("gpt2", "lora", 0, 1, 3, 512),
    Case("gpt2", "ia3", 3, 2, 2, 256),
    Case("t5", "full", 0, 1, 2, 192),
    Case("t5", "full", 1, 2, 1, 192, recompute=0.5),
    Case("t5", "full", 2, 3, 1, 128),
    Case("t5", "full", 3, 2, 1, 192, accumulation=2),
    Case("t5", "lora", 1, 2, 2, 192),
    Case("t5", "ia3", 0, 1, 4, 192),
    Case("t5", "ia3", 3, 3, 2, 192),
    Case("llama", "nf4", 0, 1, 4, 256, task="classification"),
    Case("bert", "full", 3, 2, 2, 256, task="classification"),
    Case("t5", "lora", 0, 1, 2, 192, task="classification"),
    Case("t5", "ia3", 3, 2, 2, 192, task="multiple_choice"),
    Case("t5", "adafactor", 0, 1, 1, 64, task="multiple_choice"),
    Case("llama", "lora", 0, 1, 2, 128, task="multiple_choice"),
    Case("llama", "lora", 0, 1, 2, 256, task="dpo"),
    Case("llama", "full", 3, 2, 1, 256, task="dpo"),
    Case("llama", "lora", 3, 2, 2, 256, task="focal"),
    Case("llama", "lora", 0, 1, 4, 256, packing=True),
    Case("gpt2", "full", 3, 2, 3, 256, packing=True),
    Case("llama", "lora", 0, 1, 2, 256, task="dpo", packing=True),
    Case("gpt2", "lora", 0, 1, 8, 128, task="classification", packing=True),
    Case("mamba", "full", 0, 1, 2, 512),
    Case("mamba", "full", 3, 2, 1, 512, recompute=1),
    Case("mamba", "lora", 0, 1, 1, 512),
    Case("mamba2", "full", 0, 1, 2, 512),
    Case("mamba2", "lora", 3, 2, 2, 512, recompute=0.5),
    Case("hgrn_bit", "full", 0, 1, 2, 512),
    Case("hgrn_bit", "full", 3, 2, 1, 512, recompute=1),
    Case("hgrn_bit", "lora", 0, 1, 2, 512),
]


class Result(NamedTuple):
    predicted: int
    measured: int
    tensors: int
    modules: int

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


def measure(case: Case, model: Path, folder: Path, capped: bool = True) -> Result:
    job = _job(case, model, folder).replace({"resources.device_memory": _CAP} if capped else {})
    data = encode(job, ignore)
    sizes, eval_sizes = Examples(data.train.shards).sizes, Examples(data.evals["eval"].shards).sizes
    offloads = {"offload_optimizer": case.offload, "offload_parameters": case.offload if case.zero == 3 else "none"}
    split = {"micro_batch": case.rows, "micro_batch_tokens": 4 * case.rows * case.length, "packing": case.packing}
    gathering = {"prefetch": case.prefetch and case.zero == 3, "overlap": False, "keep_gathered": case.keep_gathered}
    plan = Plan(workers=case.workers, zero=case.zero, recompute=case.recompute, **split, **offloads, **gathering)
    plan = plan.model_copy(update={"accumulation": most_micro_batches(job.train.batch_size, sizes, plan)})
    hardware = Hardware(nodes=[describe_node(case.workers, gpus=0)])
    forecaster = Forecaster(job, hardware, sizes, [eval_sizes])
    forecast = forecaster.forecast(plan)
    outcome = train_all({case: Assignment(job, plan, data)})[case]
    if outcome.error:
        raise outcome.error
    measured = outcome.of(ModelSaved)[0].peak_memory_bytes
    return Result(forecast.least_bytes, measured, forecast.peak.total, forecaster.traced_model.modules)


def _job(case: Case, model: Path, folder: Path) -> Job:
    """On rows of uneven length. The byte tokenizer makes one token of each letter."""
    draw, batch = random.Random(0), case.rows * case.accumulation * case.workers
    lengths = [case.length, *(draw.randint(case.length // 4, case.length) for _ in range(case.steps * batch - 1))]
    rows = [_row(case.task, length, label=number % 2) for number, length in enumerate(lengths)]
    folder.mkdir()
    data = {"train": write_rows(folder / "train.jsonl", rows), "eval": write_rows(folder / "eval.jsonl", rows[:1])}
    job = Job(
        task=case.task,
        imports=[FOCAL_LOSS] * (case.task == "focal"),
        model={"path": str(model)},
        data={name: str(path) for name, path in data.items()},
        train={"batch_size": batch, "steps": case.steps, "precision": case.precision},
        output={"path": str(folder / "run")},
    )
    return with_labels(job.replace(METHODS[case.method]).with_defaults(), ignore)


def _row(task: str, length: int, label: int) -> dict[str, Any]:
    prompt, answer = "a" * (length // 2), "b" * (length // 2 - 1)
    worse = "c" * (len(answer) // 2)
    of_other_tasks: dict[str, dict[str, Any]] = {
        "classification": {"text": prompt * 2, "label": label},
        "multiple_choice": {"prompt": prompt, "choices": [answer, worse, "d"], "label": label},
        "dpo": {"prompt": prompt, "chosen": answer, "rejected": worse},
    }
    return of_other_tasks.get(task, {"prompt": prompt, "completion": answer})


def _print_scratch(scratch: Path) -> None:
    """What a run takes beyond its tensors, on a model so narrow that no error in those can matter."""
    model = save_model(scratch / "narrow", "llama", num_hidden_layers=12)
    for method, (zero, workers) in product(("full", "lora"), ((0, 1), (2, 2), (3, 2))):
        case = Case("llama", method, zero, workers, 1, 16)
        result = measure(case, model, scratch / f"{method}-{zero}")
        figures = (f"{(size - result.tensors) / MIB:.1f}" for size in (result.measured, result.predicted))
        print("{}, {} modules: {} MiB measured, {} predicted".format(case.name, result.modules, *figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--scratch", action="store_true", help="measure only what a run takes beyond its tensors")
    parser.add_argument("--uncapped", action="store_true", help="set no cap, so that freed memory stays in the heap")
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.scratch:
            _print_scratch(Path(scratch))
            return
        cases = [case for case in CASES if all(word in case.name for word in arguments.words)]
        if arguments.uncapped:  # the other plans return freed memory at once, as under a cap
            cases = [case for case in cases if not case.recompute and (not case.zero or case.keep_gathered == 1)]
        families = {case.model: case.family for case in cases}
        models = {name: save_model(Path(scratch, name), family, **MODELS[name]) for name, family in families.items()}
        print("| Case | Predicted, MiB | Measured, MiB | Error |\n|---|--:|--:|--:|")
        errors = []
        for number, case in enumerate(cases):
            result = measure(case, models[case.model], Path(scratch, str(number)), not arguments.uncapped)
            errors.append(result.error)
            figures = f"{result.predicted / MIB:.0f} | {result.measured / MIB:.0f} | {result.error:+.1%}"
            print(f"| {case.name} | {figures} |", flush=True)
    median = statistics.median(map(abs, errors))
    print(f"\n{len(errors)} cases: median error {median:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}.")


if __name__ == "__main__":
    main()
