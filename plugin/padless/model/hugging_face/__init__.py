"""Flat rows in transformers' models, of version 4.51 and 5."""
