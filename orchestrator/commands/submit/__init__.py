"""Sending a job through Ray's Jobs API, and looking after it."""
