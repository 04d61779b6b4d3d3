"""Studies drive the product through its own commands, and read only the files that they write."""

import sys
from contextlib import redirect_stdout

from thinktrim.cli import main


def thinktrim(*arguments: object) -> None:
    """Runs in this process, to pay for the imports once. Standard output is kept for results."""
    with redirect_stdout(sys.stderr):
        main([str(argument) for argument in arguments])
