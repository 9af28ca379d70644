"""The command line. Each command's module has `parser()` and `run(arguments)`, and imports its engines in `run`."""

import importlib
import os
import sys
from collections.abc import Sequence

from zeroize_rewrite._errors import InputError, VerificationError

from .terminal import ExitCode, tell

_COMMANDS = ("verify", "audit", "explain", "demo", "search", "app", "status")
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = importlib.import_module(f"{__name__}.{words.pop(0) if words and words[0] in _COMMANDS else 'rewrite'}")
    try:
        code = int(
            command.run(
                command.parser().parse_intermixed_args(words)
                if "--" not in words
                else command.parser().parse_args(words)
            )
        )
        sys.stdout.flush()
        return code
    except SystemExit as exit:
        return int(exit.code or 0)
    except InputError as error:
        tell(f"zeroize-rewrite: {error}")
        return ExitCode.BAD_INPUT
    except VerificationError as error:
        tell(f"zeroize-rewrite: verification failed: {error}")
        return ExitCode.NOT_VERIFIED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        return _PIPE_CLOSED
