"""The `warpring` command."""

import signal
import sys

from ._native import run_command


def main() -> int:
    # The command is not Python code, so it would never see KeyboardInterrupt.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command([sys.executable, "-P", "-m", "warpring"], sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
