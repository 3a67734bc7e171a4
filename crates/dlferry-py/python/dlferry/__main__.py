"""The `dlferry` command."""

import signal
import sys

from ._native import _run_command


def main() -> int:
    # Python's SIGINT handler would not run until the command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _run_command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
