"""The verbs besides `run` and `tune`."""
