"""`python -m padless`, and the `padless` command of padless-core."""

import sys
from collections.abc import Sequence

from padless.cli import main as command_line
from padless.integrations.composer.host import ComposerHost


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default the process's own, and return its exit status."""
    return command_line.main(arguments, ComposerHost())


if __name__ == "__main__":
    sys.exit(main())
