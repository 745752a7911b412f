"""The errors that are reported to users as a message, without a traceback."""

import errno
import io
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class TripmarkError(Exception):
    """An error that the user can fix, such as an invalid param or a missing file."""


class UnreadableImageError(TripmarkError):
    """An image cannot be decoded. The message is the cause alone: callers add the file name."""


@contextmanager
def handle_user_errors(status: int = 1) -> Iterator[None]:
    """Print a user error as one message, and exit with `status`. Other errors keep a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The terminal's encoding may lack a character of a file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        yield
    except Exception as error:
        message = _format_user_error(error)
        if message is not None:
            print(f"ERROR: {message}", file=sys.stderr)
        elif status == 1 or type(error).__module__.startswith(("typer", "click")):
            raise
        else:
            # An uncaught exception exits with 1, which this command uses for a negative result.
            traceback.print_exc()
        sys.exit(status)


def _format_user_error(error: Exception) -> str | None:
    """Return the message for `error`, or None if it is not one that the user can fix."""
    if isinstance(error, TripmarkError):
        return str(error)
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return "The disk is full. Free some space and run the same command again."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if is_out_of_memory(error):
        return (
            "The GPU ran out of memory. Lower TRIPMARK_MICRO_BATCH, the editor's micro-batch "
            "size. In the watermark stage, lower its batch_size."
        )
    return None


def is_out_of_memory(error: Exception) -> bool:
    """Match by message, because torch, the compiler and CUDA libraries raise different types."""
    return isinstance(error, RuntimeError) and "out of memory" in str(error)
