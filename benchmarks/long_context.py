"""The longest sequence that trains under a memory cap on the CPU: python -m benchmarks.long_context [--released FOLDER]

Each run is `orchestrator run` with LoRA on a small Llama and one example a step. Its only plan keys keep the weights
and the optimizer off the disk. `FOLDER` is a checkout of an earlier release.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from bisect import bisect_left
from pathlib import Path
from typing import Any

import orchestrator
from orchestrator import Job, Plan, Run
from orchestrator.spec.units import MIB
from tests.support.long_context import MODEL, job_of
from tests.support.tiny import save_model

_LENGTHS = range(64, 2**14, 64)


def run(job: dict[str, Any], checkout: Path | None = None) -> dict[str, Any] | None:
    """Gives the run's summary, or None if the job is refused or runs out of memory."""
    file = Path(job["output"]["path"]).with_name("job.json")
    file.write_text(json.dumps(job))
    command = [sys.executable, "-m", "orchestrator", "run", str(file), "--json"]
    is_measured = not checkout and "device_memory" in job["resources"]
    if not is_measured:  # in the planner's process, the blocks that it has freed loosen the cap and blur the peak
        command.append("--no-ray")
    environment = os.environ | {"PYTHONPATH": str(checkout or Path(__file__).parents[1])}
    result = subprocess.run(command, capture_output=True, text=True, cwd=file.parent, env=environment)
    if result.returncode == 0:
        return json.loads(result.stdout)
    if "does not fit" not in result.stderr and "out of memory" not in result.stderr:
        raise RuntimeError(result.stderr)
    return None


def curve_of(job: dict[str, Any]) -> list[float]:
    return [step[key] for step in Run(job["output"]["path"]).metrics for key in ("loss", "grad_norm")]


def largest_difference(job: dict[str, Any], folder: Path) -> float:
    """Compares a finished run with one of the same job on one worker, without a cap or any step for long sequences."""
    output = {"path": tempfile.mkdtemp(dir=folder) + "/run"}
    plain = job | {"resources": {"workers": 1}, "plan": {"recompute": 0.0}, "output": output}
    run(plain)
    return max(abs(own / other - 1) for own, other in zip(curve_of(job), curve_of(plain), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--released", type=Path)
    parser.add_argument("--workers", type=int, nargs="*", default=[1, 2])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = save_model(folder / "model", **MODEL)
        if arguments.released:
            lengths = _LENGTHS[:31]
            refused = bisect_left(lengths, True, key=lambda n: not run(job_of(model, n, 1, folder), arguments.released))
            assert 0 < refused < len(lengths)
            print(
                f"The earlier release trains {lengths[refused - 1]:,} tokens, and not {lengths[refused]:,}.\n",
                flush=True,
            )
        print("| Workers | Tokens | Plan | Predicted, MiB | Measured, MiB | Off the plain curve by |")
        print("|--:|--:|---|--:|--:|--:|")
        for workers in arguments.workers:

            def lacks_a_margin(tokens: int, workers: int = workers) -> bool:
                answer = orchestrator.plan(Job(**job_of(model, tokens, workers, folder)))
                return answer.tight or not answer.fits

            tokens = _LENGTHS[bisect_left(_LENGTHS, True, key=lacks_a_margin) - 1]
            job = job_of(model, tokens, workers, folder)
            summary = run(job)
            assert summary and not summary["recoveries"], (tokens, summary)
            memory = " | ".join(f"{summary[key] / MIB:.0f}" for key in ("predicted_memory_bytes", "peak_memory_bytes"))
            plan = Plan(**summary["plan"]).describe_methods()
            print(f"| {workers} | {tokens:,} | {plan} | {memory} | {largest_difference(job, folder):.0e} |", flush=True)


if __name__ == "__main__":
    main()
