"""Mamba and Mamba-2: transformers' models, with mixers whose scan is linear in time and memory."""
