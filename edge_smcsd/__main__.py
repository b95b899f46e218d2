"""The entry point."""

import signal


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # while importing there is nothing to keep, and nothing to print
    from .cli import main as cli

    cli.main()


if __name__ == "__main__":
    main()
