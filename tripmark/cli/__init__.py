"""The `tripmark` command. Subcommands import the library lazily, to keep `--help` fast."""

from importlib.metadata import version
from typing import Annotated

import typer

from tripmark.cli import audit, compare, doctor, export, fetch, images, project, study
from tripmark.errors import handle_user_errors
from tripmark.project.process_tuning import tune_process

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # A traceback with local variables could print a private key.
)

app.command()(project.init)
app.command()(project.preset)
app.command()(images.keygen)
app.command()(images.mark)
app.command()(images.edit)
app.command()(images.check)
app.command()(export.export)
app.command()(compare.compare)
app.command()(study.study)
app.command()(fetch.fetch)
app.command()(doctor.doctor)
app.add_typer(audit.audit_app, name="audit")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tripmark {version('tripmark')}")
        raise typer.Exit


VersionFlag = Annotated[
    bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
]


@app.callback()
def main(context: typer.Context, _: VersionFlag = False) -> None:
    """Invisible watermark triggers for image editors. `dvc repro` runs one experiment."""
    tune_process()
    # For `check`, exit status 1 is a verdict, so its errors use 2.
    error_status = 2 if context.invoked_subcommand == "check" else 1
    context.with_resource(handle_user_errors(error_status))
