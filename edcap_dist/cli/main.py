"""Runs a command, and turns errors into messages and exit codes."""

import gc
import io
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

from edcap_dist.cli.parser import build_parser
from edcap_dist.core.errors import EdcapError, InputError

BAD_INPUT, FAILED, INTERRUPTED = 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # Schedulers and `ray job stop` send SIGTERM, and the work should be wound up as it is after Ctrl-C.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Ray's warnings, and whatever a model prints, must not end up among the results.
        with redirect_stdout(sys.stderr):
            name = "jobs" if "job" in arguments else "operations" if "subject" in arguments else "commands"
            module = import_module(f"edcap_dist.cli.{'check' if arguments.command == 'check' else name}")
            results, code = getattr(module, arguments.command)(arguments)
        _print(results)
        return code
    except EdcapError as error:
        from edcap_dist.report.progress import say

        say(f"edcap-dist: {error}")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)


def run() -> None:
    """As a process of its own."""
    # Collecting garbage during the imports and at exit would take a fifth of a short command.
    gc.set_threshold(100_000)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the locale cannot spell must not cost the results.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = main()
    except Exception:
        # Python's own exit code, 1, would read as a failed gate.
        traceback.print_exc()
        code = FAILED
    gc.freeze()
    sys.exit(code)


def _print(results: str) -> None:
    try:
        print(results, end="\n" * bool(results), flush=True)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
