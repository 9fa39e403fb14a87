"""`padless train`: a Foundry YAML on plain Composer, with any transformers."""
