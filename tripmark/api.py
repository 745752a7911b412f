"""The commands as Python functions. Invalid arguments and input raise `TripmarkError`."""

from tripmark.commands.audit import audit, scan
from tripmark.commands.check import Verdict, check
from tripmark.commands.compare import compare
from tripmark.commands.edit import edit, edit_folder
from tripmark.commands.export import export
from tripmark.commands.init import init, upgrade
from tripmark.commands.mark import Marked, mark
from tripmark.commands.models import Models
from tripmark.commands.results import load_metrics, load_table
from tripmark.commands.trigger_test import Trial
from tripmark.errors import TripmarkError
from tripmark.project.params import ParamOverrides
from tripmark.project.presets import apply_preset as preset
from tripmark.watermarks.keys import keygen

__all__ = [
    "Marked",
    "Models",
    "Trial",
    "TripmarkError",
    "Verdict",
    "audit",
    "check",
    "compare",
    "edit",
    "edit_folder",
    "export",
    "fetch",
    "init",
    "keygen",
    "load_metrics",
    "load_table",
    "mark",
    "preset",
    "scan",
    "upgrade",
]


def fetch(overrides: ParamOverrides | None = None) -> None:
    """Download every model and data set that the project's params, with `overrides`, name."""
    # Imported here, because it imports diffusers and open_clip, which take seconds.
    from tripmark.commands.fetch import fetch as fetch_inputs

    fetch_inputs(overrides)
