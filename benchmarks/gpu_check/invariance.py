"""Plan invariance in half precision: under several plans, and through Ray across a real out-of-memory error."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import orchestrator
from benchmarks.gpu_check.case import device
from benchmarks.gpu_check.inputs import save_model, save_rows, text

TOLERANCE = 3e-2
"""Of loss and gradient norm at any step: that of the tests in bf16."""

PLANS = (
    {"zero": 0, "packing": True, "share_prefixes": False},
    {"zero": 0, "packing": False, "micro_batch": 1, "recompute": 1.0},
    {"zero": 0, "share_prefixes": True},
    {"zero": 3, "share_prefixes": True, "recompute": 1.0},
    {"zero": 1, "offload_optimizer": "cpu"},
    {"zero": 2, "micro_batch": 2},
    {"zero": 0, "recompute": 1.0, "mlp_chunk_tokens": 32, "offload_activations": "cpu"},
    {"zero": 3, "keep_gathered": 0.5},
    {"zero": 3, "prefetch": False, "overlap": False},
    {"zero": 3, "offload_optimizer": "cpu", "offload_parameters": "cpu"},
)
_STEPS = 6
_EXHAUSTING = '''"""Once, in mid-training, asks the allocator for more memory than any device has."""

from pathlib import Path

import torch

RUN, DONE = Path({run!r}), Path({done!r})


def exhaust(_module, inputs):
    if torch.is_grad_enabled() and inputs and not DONE.exists() and any(RUN.glob("checkpoints/*/*")):
        DONE.touch()
        torch.empty(2**46, dtype=torch.uint8, device=inputs[0].device)


torch.nn.modules.module.register_module_forward_pre_hook(exhaust)
'''


def check(name: str, folder: Path) -> Iterator[dict[str, Any]]:
    has_bf16 = device().type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    rows = [{"prompt": text(3 + 7 * (n % 5), n % 4), "completion": text(2 + 9 * (n % 3), -n)} for n in range(24)]
    job = orchestrator.Job(
        task="sft",
        model={"path": save_model("llama-3.1-8b", folder, tiny=True)},
        data={"train": save_rows(rows, folder)},
        train={"batch_size": 8, "steps": _STEPS, "learning_rate": 3e-3, "precision": "bf16" if has_bf16 else "fp16"},
        output={"path": str(folder / "plain")},
    )
    plain = job.replace({"plan": {"zero": 0, "packing": False, "kernels": "reference"}})
    expected = orchestrator.run(plain, ray=False, quiet=True)
    runs = []
    for run in _under_plans(job, folder) if name == "plans" else [_across_an_error(job, folder)]:
        summary = run.summary
        runs.append({"plan": summary["plan"], "recoveries": summary["recoveries"], "error": _distance(run, expected)})
        worst = max(each["error"] for each in runs)
        has_recovered = any("out of memory" in recovery["cause"] for recovery in summary["recoveries"])
        is_right = worst <= TOLERANCE and has_recovered == (name == "recovery")
        words = f"{len(runs)} run(s) within {worst:.1e} of the plain one; {len(summary['recoveries'])} recovery(s)."
        yield {"status": "passed" if is_right else "failed", "summary": words, "runs": runs}


def _under_plans(job: orchestrator.Job, folder: Path) -> Iterator[orchestrator.Run]:
    for number, plan in enumerate(PLANS):
        pinned = job.replace({"plan": plan, "output.path": str(folder / f"plan-{number}")})
        yield orchestrator.run(pinned, ray=False, quiet=True)


def _across_an_error(job: orchestrator.Job, folder: Path) -> orchestrator.Run:
    """At ZeRO stage 3, on two GPUs where there are two. Even one worker's collectives go through NCCL."""
    run, code = folder / "recovered", folder / "exhausting.py"
    code.write_text(_EXHAUSTING.format(run=str(run), done=str(folder / "exhausted")))
    keys = {"imports": [str(code)], "plan.zero": 3, "output.path": str(run), "output.checkpoint_every": 2}
    workers = 1 if torch.cuda.device_count() == 1 else 2
    return orchestrator.run(job.replace(keys | {"resources.workers": workers}), quiet=True)


def _distance(run: orchestrator.Run, expected: orchestrator.Run) -> float:
    found, wanted = (
        torch.tensor([[line["loss"], line["grad_norm"]] for line in each.metrics]) for each in (run, expected)
    )
    assert found.shape == wanted.shape == (_STEPS, 2)
    return (found / wanted - 1).abs().nan_to_num(torch.inf).max().item()
