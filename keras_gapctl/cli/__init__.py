"""The `gapctl` command. Nothing heavy is imported until the arguments are known to be good."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from keras_gapctl.cli.arguments import parse_arguments
from keras_gapctl.cli.errors import (
    format_error,
    suppress_native_stderr,
    suppress_thread_disk_errors,
)


def main(argv: Sequence[str] | None = None) -> int:
    options = parse_arguments(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if isinstance(sys.stdout, io.TextIOWrapper):  # it may not be able to encode a class's name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with suppress_native_stderr(), suppress_thread_disk_errors():
            if options.command == "bench":
                import_module(f"keras_gapctl.experiments.{options.suite}").main(options.rest)
                return 0
            return import_module(f"keras_gapctl.cli.{options.command}").run(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if os.environ.get("GAPCTL_DEBUG"):
            raise
        print(f"gapctl: {format_error(error)}", file=sys.stderr)
        return 1
