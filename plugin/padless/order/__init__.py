"""The order: what comes at each place of an epoch. It knows no steps and no ranks."""
