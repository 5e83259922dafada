"""A timeline by rule of thumb, for a model whose code cannot be traced."""

from orchestrator.models.network import Network, recomputed_layers
from orchestrator.planner.tracing.timeline import Interval, Timeline, Weight

_SAVED_PER_FEATURE = 2  # tensors that a layer keeps for each input and output of its matrices


def rough_timeline(network: Network, tokens: int, recompute: float, backward: bool) -> Timeline:
    head = network.model.get_input_embeddings().weight if network.classifies else network.scorer.weight
    layers = network.layers() or [network.model]
    token_bytes = tokens * head.element_size()
    forward: list[Interval] = []
    reverse: list[Interval] = []
    for number, layer in enumerate(layers):
        weights = tuple(map(Weight.of, layer.parameters()))
        features = sum(sum(weight.shape) for weight in layer.parameters() if weight.dim() > 1)
        saved = token_bytes * _SAVED_PER_FEATURE * max(features, head.shape[1])
        kept = token_bytes * head.shape[1] if number < recomputed_layers(recompute, len(layers)) else saved
        flops = 2 * tokens * sum(weight.elements for weight in weights)
        forward.append(Interval("use", weights, saved, kept if backward else 0, flops, saved, len(weights)))
        backward_use = Interval("use", weights, 2 * saved - kept, -kept, 2 * flops, saved, len(weights))
        gradients = [Interval("gradient", (weight,)) for weight in weights if weight.trains]
        reverse = [backward_use, *gradients, *reverse]
    logits = 0
    if not network.classifies:  # three fp32 tensors of [chunk, vocabulary]
        logits = 3 * 4 * min(tokens, network.scorer.chunk_tokens) * network.scorer.vocabulary
    scoring = Interval("use", (Weight.of(head),), logits, flops=2 * tokens * head.numel())
    if network.teacher:
        forward[:0] = rough_timeline(network.teacher, tokens, 0, backward=False)[:-1]
        scoring = Interval("use", scoring.weights, 2 * logits, flops=scoring.flops)
    if not backward:
        return [*forward, scoring, Interval("end")]
    return [*forward, scoring, Interval("backward"), *reverse, Interval("end")]
