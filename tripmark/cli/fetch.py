"""The `fetch` command."""

from typing import Annotated

from typer import Option


def fetch(
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set",
            "-S",
            help="NAME=VALUE, such as profile=paper, for this download. params.yaml is unchanged.",
        ),
    ] = None,
) -> None:
    """Download the models and data that the params name, so that `dvc repro` runs offline."""
    from tripmark.commands import fetch as fetch_command
    from tripmark.studies.definition import parse_overrides

    fetch_command.fetch(parse_overrides(assignments or []))
    print("Everything that these params need is cached.")
