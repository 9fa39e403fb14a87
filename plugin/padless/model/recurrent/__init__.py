"""Convolutions and recurrent scans over a tree. Each needs only a little of a prefix: its last inputs, or its state."""
