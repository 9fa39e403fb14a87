"""The convention for labels that torch and transformers share."""

IGNORED = -100  # The label of a token that is not trained.
