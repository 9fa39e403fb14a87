"""Tokenised data on disk: built once, memory-mapped by every rank and worker."""
