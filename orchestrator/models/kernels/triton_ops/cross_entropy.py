"""Cross-entropy that turns logits into their own gradients, in two reads and one write and with no copy in fp32."""

import torch
import triton
import triton.language as tl

Tensor = torch.Tensor

BLOCK = 8192


@triton.jit
def cross_entropy_kernel(logits_ptr, targets_ptr, scores_ptr, vocabulary, block: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * vocabulary
    target = tl.load(targets_ptr + row)
    of_target = tl.load(logits_ptr + target).to(tl.float32)
    largest, total = of_target, tl.zeros([], tl.float32)
    for start in range(0, vocabulary, block):
        columns = start + tl.arange(0, block)
        logits = tl.load(logits_ptr + columns, mask=columns < vocabulary, other=float("-inf")).to(tl.float32)
        larger = tl.maximum(largest, tl.max(logits))
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(logits - larger))
        largest = larger
    tl.store(scores_ptr + row, of_target - largest - tl.log(total))
    for start in range(0, vocabulary, block):
        columns = start + tl.arange(0, block)
        logits = tl.load(logits_ptr + columns, mask=columns < vocabulary, other=float("-inf")).to(tl.float32)
        gradient = tl.exp(logits - largest) / total - tl.where(columns == target, 1.0, 0.0)
        tl.store(logits_ptr + columns, gradient, mask=columns < vocabulary)


@torch.library.custom_op("orchestrator::cross_entropy_", mutates_args=["logits", "scores"])
def _launch(logits: Tensor, targets: Tensor, scores: Tensor) -> None:
    cross_entropy_kernel[(len(logits),)](logits, targets, scores, logits.shape[1], BLOCK, num_warps=16)


def cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Gives each target's log-probability in fp32, and overwrites `logits` with the gradient of its negative.

    Shapes: logits [tokens, vocabulary], contiguous; targets [tokens].
    """
    scores = logits.new_empty(len(logits), dtype=torch.float32)
    _launch(logits, targets.contiguous(), scores)
    return scores
