"""The `samediff` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from samediff.cli import bench, demo, engines
from samediff.errors import SameDiffError
from samediff.version import __version__


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"samediff: {message}. See `{self.prog} --help`.\n")


def _parser() -> _Parser:
    parser = _Parser(prog="samediff", description="Build, run, time and inspect engines.")
    parser.add_argument("--version", action="version", version=f"samediff {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, command, add_arguments in (
        ("demo", demo.demo, demo.add_arguments),
        ("build", engines.build, engines.add_build_arguments),
        ("run", engines.run, engines.add_run_arguments),
        ("bench", bench.bench, bench.add_arguments),
        ("inspect", engines.inspect, engines.add_inspect_arguments),
    ):
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and gives the exit status."""
    options = _parser().parse_args(arguments)
    try:
        options.command(options)
    except (SameDiffError, OSError) as error:
        print(f"samediff: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except MemoryError:
        print("samediff: There is not enough memory. Use smaller shapes.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
