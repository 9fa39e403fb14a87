"""What LLM Foundry and the command line reach through entry points."""

__all__: list[str] = []
