"""Reject invalid settings before any result is deleted, and write each later stage's digest."""

import sys
from pathlib import Path

from tripmark.commands.plan import plan_pipeline
from tripmark.errors import handle_user_errors


def main(pipeline: Path) -> None:
    with handle_user_errors():
        plan_pipeline(pipeline)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
