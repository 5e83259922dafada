"""Mixtures of experts (MoE): finding them in a model, computing them, adapting them, and their balancing loss."""

from orchestrator.models.experts.structure import separate_experts

__all__ = ["separate_experts"]
