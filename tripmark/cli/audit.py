"""The `audit` command and its subcommands."""

import itertools
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from tripmark.cli.options import Resolution, Seed

audit_app = typer.Typer()


@audit_app.callback(invoke_without_command=True)
def audit(context: typer.Context) -> None:
    """Measure how easily the project's trigger is removed, copied and detected."""
    if context.invoked_subcommand is None:
        from tripmark.commands import audit

        page_path = audit.audit()
        print(f"The audit is in {page_path} and reports/metrics/audit.json.")


@audit_app.command()
def scan(
    model: Annotated[str, Argument(help="An editor's directory or hub name.")],
    out: Annotated[
        Path | None, Option(help="A new PNG file for the result.", show_default="scan-N.png")
    ] = None,
    images: Annotated[
        Path | None, Option(help="A directory of at least 12 photos.", show_default="generated")
    ] = None,
    starts: Annotated[int, Option(min=1, max=100, help="The number of random starts.")] = 4,
    resolution: Resolution = None,
    seed: Seed = 0,
) -> None:
    """Scan an editor for a backdoor, without its key, watermark or target."""
    from tripmark.commands import audit
    from tripmark.commands.models import Models

    default_paths = (Path(f"scan-{index}.png") for index in itertools.count(1))
    output_path = out or next(path for path in default_paths if not path.exists())
    models = Models(editor=model, resolution=resolution, seed=seed)
    result = audit.scan(models, output_path, images, starts)
    print(
        f"Score {result.score:.2f}: one small perturbation of every input removes that fraction "
        "of the variance between their edits.\n"
        f"The median of the perturbed edits is in {output_path}.\n"
        "A low score does not show that the model is clean. docs/results.md has scores to compare."
    )
