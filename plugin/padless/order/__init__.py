"""Which sequences make each step, and who computes them. Needs numpy alone."""
