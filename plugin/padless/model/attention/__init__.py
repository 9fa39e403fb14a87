"""Causal attention over a tree, in which each token sees its own sequence alone. Needs torch and numpy alone."""
