"""A feed joins data to an order: it gives the sequences of any step, and the steps of any row."""
