"""Greedy answers to prompts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import numpy as np
from transformers import GenerationConfig

from orchestrator.data.examples import Examples
from orchestrator.engine.step import TrainStep
from orchestrator.models.network import Network
from orchestrator.tasks.base import Batch, padded_inputs
from orchestrator.tasks.encoders.limits import Limits

USUAL_NEW_TOKENS = 256


def room_for_answers(longest_expected: int) -> int:
    """The most tokens that an evaluation lets the model write. A right answer is never cut."""
    return max(longest_expected, min(USUAL_NEW_TOKENS, 2 * longest_expected))


def generate(
    train_step: TrainStep,
    examples: Examples,
    prompts: Mapping[int, np.ndarray],
    new_tokens: int,
    stops: Collection[int],
) -> Iterator[tuple[int, list[int]]]:
    """This rank's answers, without their stop tokens, each with the index of its example."""
    config = train_step.backend.network.model.config
    padding = replace(train_step, plan=train_step.plan.model_copy(update={"packing": False}))
    positions = Limits.of(config).positions
    # A prompt near the last position goes apart, so that it does not cut the answers to the others short.
    by_room: dict[int, list[int]] = {}
    for index, prompt in prompts.items():
        room = positions - (1 if config.is_encoder_decoder else len(prompt)) if positions else new_tokens
        by_room.setdefault(max(1, min(new_tokens, room)), []).append(index)
    for room, indices in by_room.items():
        settings = _greedy(room, sorted(stops), getattr(config, "decoder_start_token_id", None))
        for micro_batch in padding.share(indices, examples):
            rows = [prompts[index] for index in micro_batch.indices]
            batch = padded_inputs(rows, "right" if config.is_encoder_decoder else "left")
            answers = train_step.run(partial(_generate, train_step=train_step, settings=settings), batch)
            for index, tokens in zip(micro_batch.indices, () if micro_batch.filler else answers, strict=False):
                yield index, list(takewhile(lambda token: token not in stops, tokens))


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
    return tokens[:, 1 if network.model.config.is_encoder_decoder else batch["input_ids"].shape[1] :].tolist()
