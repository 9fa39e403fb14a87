"""From files to examples: reading rows, tokenising them, storing the tokens, and the datasets that serve them."""
