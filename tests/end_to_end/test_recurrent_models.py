"""Small versions of the two recurrent workloads, on public text."""

import math
from collections import Counter
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, models, trainers

import orchestrator
from orchestrator import Job
from orchestrator.data.examples import Examples
from orchestrator.spec.events import ignore
from orchestrator.tasks.prepare import encode

pytestmark = pytest.mark.slow

JOBS = Path(__file__).parents[2] / "jobs"


def test_a_small_mamba_trains_at_16384_tokens_within_its_predicted_memory(shared, tiny_model, tmp_path):
    (tmp_path / "config.json").write_text('{"d_model": 128, "n_layer": 4, "vocab_size": 259}')
    keys = {
        "model": {"path": tmp_path, "init": "random", "tokenizer": tiny_model()},
        "data.train": shared / "data/tiny_shakespeare/input.txt",
        "data.eval": 0.03,
        "train": {"batch_size": 1, "steps": 15, "learning_rate": 5e-3},
        "resources.device_memory": "600MiB",
        "output.path": tmp_path / "run",
    }
    run = orchestrator.run(Job.load(JOBS / "mamba-2.8b-16k.yaml", keys))
    summary = run.summary
    print(summary)
    assert max(line["tokens"] for line in run.metrics) == 16384 and summary["recoveries"] == []
    assert summary["eval"]["loss"] < 0.7 * summary["eval_before"]["loss"]
    assert summary["predicted_memory_bytes"] == pytest.approx(summary["peak_memory_bytes"], rel=0.1)


def test_a_small_hgrn_bit_beats_the_unigram_entropy_of_japanese_on_two_workers(shared, tmp_path):
    text = shared / "data/japanese_text/wagahaiwa_nekodearu.txt"
    characters = Tokenizer(models.BPE())
    characters.train([str(text)], trainers.BpeTrainer(vocab_size=1, special_tokens=["<|end|>"], show_progress=False))
    transformers.PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="<|end|>").save_pretrained(
        tmp_path / "ja"
    )
    keys = {
        "model.tokenizer": tmp_path / "ja",
        "model.config": {"hidden_size": 96, "num_hidden_layers": 2},
        "data": {"train": text, "eval": 0.05, "max_length": 128},
        "train.batch_size": 16,
        "resources.workers": 2,
        "plan.zero": 3,
        "output": {"path": tmp_path / "run"},
    }
    job = Job.load(JOBS / "hgrn-bit-370m.yaml", keys)
    data = encode(job, ignore)
    examples = Examples([*data.train.shards, *data.evals["eval"].shards])
    counts = Counter(token for index in range(len(examples)) for token in examples[index]["input_ids"].tolist())
    entropy = -sum(n * math.log(n / counts.total()) for n in counts.values()) / counts.total()
    summary = orchestrator.run(job).summary
    print(f"unigram entropy {entropy:.3f}", summary)
    assert summary["eval"]["loss"] < entropy
