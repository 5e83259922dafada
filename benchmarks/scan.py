"""Our Mamba scan against transformers' fallback, and over lengths: python -m benchmarks.scan

Each figure is a forward and backward pass of a whole two-layer model on one row, in a process of its own: the
quickest of three (for the fallback, its second), and the peak of RAM beyond the idle process.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers

from orchestrator.engine.memory import MemoryMeter, return_freed_tensors
from orchestrator.models.families.mamba.mixers import replace_mixers
from orchestrator.spec.units import MIB

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "vocab_size": 256}
MODELS = {"mamba": SIZES, "mamba2": SIZES | {"num_heads": 4, "n_groups": 1, "state_size": 64}}
LENGTHS = (1024, 2048, 4096, 8192, 16384)
COMPARED_AT = 2048


def measure(family: str, length: int, ours: bool) -> tuple[float, int]:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **MODELS[family]))
    if ours:
        replace_mixers(model)
    tokens, cpu = torch.randint(256, (1, length)), torch.device("cpu")

    def seconds(tokens: torch.Tensor) -> float:
        started = time.perf_counter()
        model(tokens, labels=tokens).loss.backward()
        return time.perf_counter() - started

    return_freed_tensors(cpu, at_once=True)
    seconds(tokens[:, :64])
    meter = MemoryMeter(cpu)
    seconds(tokens)
    peak = meter.peak_bytes()
    return_freed_tensors(cpu, at_once=False)
    return min(seconds(tokens) for _ in range(3 if ours else 1)), peak


def main() -> None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["orchestrator.engine.memory", "orchestrator.models.families.mamba.mixers"])
    print("| Model | Scan | Tokens | Seconds | MiB | µs a token | KiB a token |\n|---|---|--:|--:|--:|--:|--:|")
    for family in MODELS:
        results = {}
        for length, ours in [*((length, True) for length in LENGTHS), (COMPARED_AT, False)]:
            with ProcessPoolExecutor(1, context) as pool:
                seconds, peak = results[length, ours] = pool.submit(measure, family, length, ours).result()
            figures = f"{seconds:.2f} | {peak / MIB:.0f} | {1e6 * seconds / length:.0f} | {peak / 1024 / length:.0f}"
            print(f"| {family} | {'ours' if ours else 'fallback'} | {length:,} | {figures} |", flush=True)
        shares = (
            own / other for own, other in zip(results[COMPARED_AT, True], results[COMPARED_AT, False], strict=True)
        )
        print("{} at {:,} tokens: {:.3f} of the time, {:.3f} of the memory".format(family, COMPARED_AT, *shares))


if __name__ == "__main__":
    main()
