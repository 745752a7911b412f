"""The `compare` command."""

from typing import Annotated, Literal

from typer import Argument, Option


def compare(
    experiments: Annotated[
        list[str] | None,
        Argument(
            help="Experiment names, Git revisions, or `workspace`. By default, the current "
            "commit's experiments (or HEAD, if it has none) and the workspace.",
            show_default=False,
        ),
    ] = None,
    output_format: Annotated[
        Literal["text", "markdown", "latex"], Option("--format", help="The table's format.")
    ] = "text",
) -> None:
    """Print the params that differ between runs, and the headline metrics with their intervals."""
    from tripmark.studies.comparison import format_comparison, load_run_records

    print(format_comparison(load_run_records(experiments or []), output_format))
