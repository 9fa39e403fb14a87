"""Training on pairs: DPO and its relatives, and reward models."""
