"""Run the trials that a command line names. Standard library only."""

import argparse
import sys
from collections.abc import Callable, Mapping

from steps import say


def expect(holds: object, problem: str) -> None:
    if not holds:
        sys.exit(problem)


def try_named(
    program: str, trials: Mapping[str, Callable[[], None]], prepare: Callable[[], None] = lambda: None
) -> None:
    parser = argparse.ArgumentParser(prog=program)
    parser.add_argument("names", nargs="*", metavar="TRIAL", help="by default, all")
    parser.add_argument("--list", action="store_true", help="show the trials' names")
    arguments = parser.parse_args()
    if arguments.list:
        print(*trials, sep="\n")
        return
    if unknown := [name for name in arguments.names if name not in trials]:
        parser.error(f"no trial is named {unknown[0]}; --list shows them")
    prepare()
    failed = []
    for name in arguments.names or trials:
        say(f"trying {name}")
        try:
            trials[name]()
        except (SystemExit, Exception) as problem:  # a step that fails ends its trial alone
            failed.append(name)
            print(f"{name}: FAILED\n{problem}", flush=True)
        else:
            print(f"{name}: passed", flush=True)
    sys.exit(f"edge-smcsd: these failed: {', '.join(failed)}" if failed else 0)
