"""The `padless` command, where Foundry is installed."""

import sys
from collections.abc import Sequence

from padless.cli import main as command_line
from padless_foundry.host import FoundryHost


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default the process's own, and return its exit status."""
    return command_line.main(arguments, FoundryHost())


if __name__ == "__main__":
    sys.exit(main())
