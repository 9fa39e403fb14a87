"""The `padless` command, and what it makes of a training YAML."""
