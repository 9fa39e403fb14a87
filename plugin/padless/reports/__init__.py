"""Answers to questions about a run, as plain data."""
