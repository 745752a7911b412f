"""Presets: named sets of param values, each a YAML file in the `presets` directory.

A file's first line is a comment that describes it. A name without a profile prefix, such as
`finetune.epochs`, applies to both profiles.

A preset that sets `editor.source` is an editor preset, and any other is a recipe. One of each can
be combined. Their values apply in this order, and later ones win: the editor preset, the recipe,
and then the file `EDITOR+RECIPE.yaml`, if there is one.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ruamel.yaml import YAML

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.params import (
    ParamOverrides,
    add_profile_prefix,
    flatten_params,
    load_default_params,
    merge_params,
    read_params_file,
    set_params,
    validate_params,
)
from tripmark.project.params_file import update_params_file
from tripmark.project.schema import PROFILE_NAMES, Params

PRESET_DIRECTORY = Path(__file__).with_suffix("")
PRESET_FILES = {path.stem: path for path in sorted(PRESET_DIRECTORY.glob("*.yaml"))}
PRESET_NAMES = [name for name in PRESET_FILES if "+" not in name]


def list_presets() -> dict[str, str]:
    """Return the description of each preset, by name."""
    descriptions = {}
    for name in PRESET_NAMES:
        first_line = PRESET_FILES[name].read_text().splitlines()[0]
        descriptions[name] = first_line.removeprefix("# ")
    return descriptions


def load_preset(
    names: str | Sequence[str], profile: str, editor: str | None = None
) -> ParamOverrides:
    """Return the top-level values and those of `profile` that the presets select, by full name.

    The result also resets each param that another preset sets, so it does not depend on which
    preset was applied before.

    Args:
        names: Preset names in any order, as a sequence or as one string with spaces between them.
        profile: `demo` or `paper`.
        editor: The profile's current `editor.source`. The params of an editor preset are reset
            only if that preset selects this editor, so that a user's own editor keeps its params.
    """
    selected_files = _select_preset_files(names.split() if isinstance(names, str) else names)
    defaults = flatten_params(load_default_params())
    values: ParamOverrides = {}
    for file_name in PRESET_FILES:
        editor_preset = file_name.partition("+")[0]
        if _get_editor_source(editor_preset, profile) in (None, editor):
            values |= {name: defaults[name] for name in _read_preset_file(file_name, profile)}
    for file_name in selected_files:
        values |= _read_preset_file(file_name, profile)
    return values


def load_paper_params() -> Params:
    """Return the params of the paper's experiment at full size."""
    return validate_params(set_params({"profile": "paper"}, load_preset("paper", "paper")))


def apply_preset(name: str, *other_names: str) -> dict[str, tuple[object, object]]:
    """Write one preset, or an editor preset and a recipe, into both profiles of `params.yaml`.

    Returns:
        The old and new value of each param that changed, by dotted name.
    """
    content = read_params_file()
    validate_params(content)
    old_values = flatten_params(merge_params(load_default_params(), content))
    new_values: ParamOverrides = {}
    for profile in PROFILE_NAMES:
        editor = old_values[f"{profile}.editor.source"]
        new_values |= load_preset([name, *other_names], profile, editor)
    changes = {key: value for key, value in new_values.items() if old_values.get(key) != value}
    validate_params(set_params(content, changes))
    update_params_file(paths.find_project_root(), changes)
    return {key: (old_values.get(key), value) for key, value in changes.items()}


def _select_preset_files(names: Sequence[str]) -> list[str]:
    """Return the stems of the files that `names` stand for, in the order in which they apply."""
    editor_presets = []
    recipes = []
    for name in sorted(set(names)):
        if name not in PRESET_NAMES:
            raise TripmarkError(
                f"There is no preset {name}. The presets are: {', '.join(PRESET_NAMES)}."
            )
        if _get_editor_source(name, "demo"):
            editor_presets.append(name)
        else:
            recipes.append(name)
    for alternatives in (editor_presets, recipes):
        if len(alternatives) > 1:
            raise TripmarkError(
                f"The presets {' and '.join(alternatives)} set the same params. Combine one "
                "editor with one recipe, as in `tripmark preset klein hardened`."
            )
    file_names = editor_presets + recipes
    combination = "+".join(file_names)
    if len(file_names) > 1 and combination in PRESET_FILES:
        file_names.append(combination)
    return file_names


def _get_editor_source(name: str, profile: str) -> str | None:
    return _read_preset_file(name, profile).get(f"{profile}.editor.source")


@cache
def _read_preset_file(file_name: str, profile: str) -> ParamOverrides:
    """Return the file's top-level values and those for `profile`, by full dotted name."""
    content = YAML(typ="safe").load(PRESET_FILES[file_name]) or {}
    other_prefixes = tuple(f"{name}." for name in PROFILE_NAMES if name != profile)
    values = add_profile_prefix(profile, content)
    return {name: value for name, value in values.items() if not name.startswith(other_prefixes)}
