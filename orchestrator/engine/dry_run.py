"""Trying the hardest step before the first real one, without changing anything."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from orchestrator.data.batches import worst_micro_batch
from orchestrator.data.examples import Examples
from orchestrator.engine.optimizer import set_updates
from orchestrator.engine.step import TrainStep
from orchestrator.models.experts import separate_experts
from orchestrator.models.loading import summarize_names
from orchestrator.models.network import Network
from orchestrator.spec.errors import JobError
from orchestrator.spec.events import Listener, Notice
from orchestrator.spec.job import Job


def dry_run(job: Job, train_step: TrainStep, examples: Examples, emit: Listener) -> None:
    """Two steps with no gradient and no rate. The first creates Adam's state; the second meets it at its fullest."""
    with _watching_gradients(train_step.backend.network) as unreached:
        idle_step(train_step, examples, [[int(examples.sizes.length.argmin())]])
    if unreached:
        problem = f"no gradient reaches {summarize_names(sorted(unreached))}"
        if job.adapter:
            raise JobError(f"adapter.targets: {problem}. Name only layers that the model calls on text.")
        emit(Notice(message=f"The model does not use all its weights on text: {problem}.", warning=True))
    worst = worst_micro_batch(job.train.batch_size, examples.sizes, train_step.plan)
    # A second micro-batch runs beside the gradients of the first.
    idle_step(train_step, examples, [worst] * min(2, train_step.plan.accumulation))
    set_updates(train_step.backend.optimizer, 0)


def idle_step(train_step: TrainStep, examples: Examples, micro_batches: list[list[int]]) -> None:
    for indices in micro_batches:
        batch = train_step.task.collate([examples[index] for index in indices])
        train_step.backend.backward(train_step.loss_sum(batch) * 0, loss_scale=1.0)
    train_step.backend.step(learning_rate=0.0, loss_scale=1.0)


@contextmanager
def _watching_gradients(network: Network) -> Iterator[set[str]]:
    """The names of the trainable tensors that no gradient has reached yet. One example need not reach every expert."""
    of_experts = {weight for experts in separate_experts(network) for weight in experts.parameters()}
    waiting = {name for name, weight in network.trainable().items() if weight not in of_experts}
    with ExitStack() as hooks:
        for name, weight in network.trainable().items():
            hooks.enter_context(weight.register_hook(partial(lambda name, _: waiting.discard(name), name)))
        yield waiting
