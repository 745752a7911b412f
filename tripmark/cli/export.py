"""The `export` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

PUSH_HELP = "Upload public/ to this Hugging Face repository. A new one is created as private."


def export(
    directory: Annotated[Path, Argument(help="The directory to create.")],
    trigger: Annotated[
        int | None, Option(metavar="N", help="Put only the key of this index in private/.")
    ] = None,
    push: Annotated[str | None, Option(metavar="OWNER/NAME", help=PUSH_HELP)] = None,
) -> None:
    """Copy this run's editor, watermark and keys to where no later `dvc repro` replaces them."""
    from tripmark.commands.export import export as export_models

    directory = export_models(directory, trigger=trigger, push=push)
    print(f"{directory / 'public'} is the editor, to share. Keep {directory / 'private'} secret.")
    if push:
        print(f"Uploaded {directory / 'public'} to {push}.")
    print(f"To use them anywhere: tripmark mark --from {shlex.quote(str(directory.resolve()))} ...")
