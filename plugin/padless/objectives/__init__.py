"""Objectives over pairs: DPO and its relatives, with their reference, and the loss of a reward model."""
