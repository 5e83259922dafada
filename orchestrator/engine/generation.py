"""Greedy answers to prompts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Literal

import numpy as np
from transformers import GenerationConfig, PreTrainedConfig

from orchestrator.data.examples import Examples
from orchestrator.engine.step import TrainStep
from orchestrator.models.network import Network
from orchestrator.tasks.base import Batch, padded_inputs
from orchestrator.tasks.encoders.limits import Limits

USUAL_NEW_TOKENS = 256


def max_new_tokens_for(longest_expected: int) -> int:
    """Gives the most tokens that an evaluation lets the model write. A right answer is never cut."""
    return max(longest_expected, min(USUAL_NEW_TOKENS, 2 * longest_expected))


def generate(
    train_step: TrainStep,
    examples: Examples,
    prompts: Mapping[int, np.ndarray],
    new_tokens: int,
    stops: Collection[int],
) -> Iterator[tuple[int, list[int]]]:
    """Yields this rank's answers, without their stop tokens, each with the index of its example."""
    config = train_step.backend.network.model.config
    padded = replace(train_step, plan=train_step.plan.padded)
    padding_side: Literal["left", "right"] = "right" if config.is_encoder_decoder else "left"
    for budget, indices in _by_token_budget(prompts, new_tokens, config).items():
        settings = _greedy(budget, sorted(stops), getattr(config, "decoder_start_token_id", None))
        for micro_batch in padded.micro_batches(indices, examples):
            batch = padded_inputs([prompts[index] for index in micro_batch.indices], padding_side)
            answers = train_step.run(partial(_generate, train_step=train_step, settings=settings), batch)
            if micro_batch.filler:
                continue
            for index, tokens in zip(micro_batch.indices, answers, strict=True):
                yield index, list(takewhile(lambda token: token not in stops, tokens))


def _by_token_budget(
    prompts: Mapping[int, np.ndarray], new_tokens: int, config: PreTrainedConfig
) -> dict[int, list[int]]:
    """Groups the prompts' indices by how many tokens may follow them.

    A prompt near the model's last position goes apart, so that it does not cut the answers to the others short.
    """
    positions = Limits.of(config).positions
    groups: dict[int, list[int]] = {}
    for index, prompt in prompts.items():
        budget = new_tokens
        if positions:
            taken = 1 if config.is_encoder_decoder else len(prompt)
            budget = min(budget, positions - taken)
        groups.setdefault(max(1, budget), []).append(index)
    return groups


def _greedy(new_tokens: int, stops: Sequence[int], decoder_start: int | None) -> GenerationConfig:
    return GenerationConfig(
        do_sample=False,
        num_beams=1,
        max_new_tokens=new_tokens,
        eos_token_id=stops or None,
        pad_token_id=stops[0] if stops else 0,
        decoder_start_token_id=decoder_start,
    )


def _generate(network: Network, batch: Batch, train_step: TrainStep, settings: GenerationConfig) -> list[list[int]]:
    # Under ZeRO-3 a rank that has finished must go on lending its weights to those that have not.
    synced = train_step.plan.zero == 3 and train_step.ranks.size > 1
    tokens = network.model.generate(**batch, generation_config=settings, synced_gpus=synced)
    answers_start = 1 if network.model.config.is_encoder_decoder else batch["input_ids"].shape[1]
    return tokens[:, answers_start:].tolist()  # [rows, new tokens]
