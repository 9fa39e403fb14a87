"""From rows to tokens with a loss mask."""
