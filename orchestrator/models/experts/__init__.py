"""Mixtures of experts (MoE): finding them in a model, computing them, adapting them, and their balancing loss."""
