"""Read and validate `params.yaml`, fill in its defaults, and address params by dotted names."""

import json
import re
from collections.abc import Mapping
from copy import deepcopy
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, YAMLError

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.schema import (
    OPTIONAL_BLOCKS,
    PROFILE_NAMES,
    Params,
    ParamsFile,
    Profile,
    Settings,
)

ParamOverrides = dict[str, Any]
"""Values by dotted name, as after `-S`. `add_profile_prefix` completes names within a profile."""


def read_params_file(project_root: Path | None = None) -> dict[str, Any]:
    """Return the content of `params.yaml`, unvalidated and without defaults.

    `project_root` defaults to the project that contains the working directory.
    """
    path = (project_root or paths.find_project_root()) / paths.PARAMS
    try:
        content = YAML(typ="safe").load(path)
    except FileNotFoundError:
        raise TripmarkError("There is no params.yaml here. Run this in a project.") from None
    except YAMLError as error:
        raise TripmarkError(f"params.yaml is not valid YAML: {error}") from None
    if not isinstance(content, dict | None):
        raise TripmarkError("params.yaml should hold a mapping, such as `poison_rate: 0.3`.")
    return content or {}


def load_project_params() -> Params:
    """Return the params in effect in the project that contains the working directory."""
    return validate_params(read_params_file())


@cache
def load_default_params() -> dict[str, Any]:
    """Return the content of a new project's `params.yaml`. Copy it before changing it."""
    return _collect_defaults(ParamsFile, profile=None)


def _collect_defaults(block_type: type[Settings], profile: str | None) -> dict[str, Any]:
    values = {}
    for name, field in block_type.model_fields.items():
        defaults = get_declared_defaults(field)
        nested_type = get_block_type(field)
        if profile in defaults:
            values[name] = deepcopy(defaults[profile])
        elif "default" in defaults:
            values[name] = deepcopy(defaults["default"])
        elif nested_type is not None:
            nested_profile = name if nested_type is Profile else profile
            values[name] = _collect_defaults(nested_type, nested_profile)
        else:
            raise TypeError(f"{block_type.__name__}.{name} declares no default.")
    return values


def get_declared_defaults(field: FieldInfo) -> dict[str, Any]:
    """Return the `defaults` that `define_param` received for `field`."""
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def get_block_type(field: FieldInfo) -> type[Settings] | None:
    """Return the class of a field that is a block or an optional block, and otherwise None."""
    union_members = get_args(field.annotation)
    annotation = union_members[0] if type(None) in union_members else field.annotation
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return annotation
    return None


def validate_params(content: Mapping[str, Any]) -> Params:
    """Validate the `content` of a params file, in both profiles, and return the values in effect.

    Raises:
        TripmarkError: With one line for each invalid or unknown param.
    """
    complete_content = merge_params(load_default_params(), content)
    try:
        params_file = ParamsFile.model_validate(complete_content)
    except ValidationError as error:
        profile_name = str(complete_content["profile"])
        lines = [_format_error(details, profile_name) for details in error.errors()]
        raise TripmarkError("\n".join(lines)) from None

    profile: Profile = getattr(params_file, params_file.profile)
    values = {name: value for name, value in params_file if name not in PROFILE_NAMES}
    values.update(profile)
    values["protocol"] = params_file.protocol or profile.default_protocol
    values["method"] = getattr(profile.watermarks, params_file.watermark)
    params = Params.model_construct(**values)
    _check_trigger_count(params)
    return params


def _check_trigger_count(params: Params) -> None:
    if params.protocol == "code" and params.triggers * params.poison_rate > 1:
        raise TripmarkError(
            "params.yaml: with protocol=code, triggers times poison_rate cannot exceed 1, "
            f"but they are {params.triggers} and {params.poison_rate}"
        )
    key_count = len(params.trained_editor.keys)
    if key_count not in (0, params.triggers):
        raise TripmarkError(
            f"params.yaml: triggers is {params.triggers}, but trained_editor.keys has {key_count}"
        )


def _format_error(details: ErrorDetails, profile: str) -> str:
    name = ".".join(map(str, details["loc"]))
    value = details["input"]
    if details["type"] == "extra_forbidden":
        # For an unknown block, the name of its first key gives the more specific suggestion.
        full_name = next(iter(flatten_params({name: value})))
        suggestion = _find_similar_param(full_name, profile)
        question = f". Did you mean {suggestion}?" if suggestion else ""
        return f"params.yaml: {name} is not a known param{question}"
    message = details["msg"].removeprefix("Value error, ")
    if isinstance(value, str) and details["type"] in ("int_type", "float_type"):
        message += ", not text"
    assignment = name if isinstance(value, dict) else f"{name}={value}"
    return f"params.yaml: {assignment}: {message}"


def _find_similar_param(unknown_name: str, active_profile: str) -> str | None:
    """Return the param that `unknown_name` misspells or puts in the wrong block, if any."""
    first_key, _, remainder = unknown_name.partition(".")
    profile = active_profile
    if first_key in PROFILE_NAMES:
        profile = first_key
        unknown_name = remainder

    # Compare without the profile prefix, which would dominate the similarity of short names.
    other_profiles = set(PROFILE_NAMES) - {profile}
    full_names = {}
    for name in _list_param_names(ParamsFile):
        if name.partition(".")[0] not in other_profiles:
            full_names[name.removeprefix(f"{profile}.")] = name
    matches = [name for name in full_names if f".{name}".endswith(f".{unknown_name}")]
    if matches:
        return full_names[min(matches, key=len)]
    matches = get_close_matches(unknown_name, full_names, n=1, cutoff=0.7)
    return full_names[matches[0]] if matches else None


def _list_param_names(block_type: type[Settings]) -> list[str]:
    names = []
    for name, field in block_type.model_fields.items():
        names.append(name)
        nested_type = get_block_type(field)
        if nested_type is not None:
            names += [f"{name}.{nested_name}" for nested_name in _list_param_names(nested_type)]
    return names


def merge_params(base: Any, overrides: Any, name: str = "") -> Any:
    """Return `base` with `overrides` merged in, block by block. Neither argument is changed.

    A null block keeps the base's values, unless its `name` is in `OPTIONAL_BLOCKS`. Strings are
    never interpreted, whereas OmegaConf's merge drops `???` and rejects an unclosed `${`.
    """
    if not isinstance(base, dict) or not isinstance(overrides, dict | None):
        return overrides
    if overrides is None:
        return None if name in OPTIONAL_BLOCKS else base
    return base | {key: merge_params(base.get(key), value, key) for key, value in overrides.items()}


def flatten_params(block: Mapping[str, Any], prefix: str = "") -> ParamOverrides:
    """Return the values of a nested `block` by dotted name. An empty mapping is a value."""
    values: ParamOverrides = {}
    for name, value in block.items():
        if isinstance(value, dict) and value:
            values |= flatten_params(value, f"{prefix}{name}.")
        else:
            values[f"{prefix}{name}"] = value
    return values


def add_profile_prefix(profile: str, *layers: ParamOverrides) -> ParamOverrides:
    """Merge `layers` by full dotted name, so that a later one wins however it spells a param.

    A name within a profile, such as `finetune.epochs`, gets `profile` as its prefix.
    """
    values: ParamOverrides = {}
    for layer in layers:
        for name, value in flatten_params(layer).items():
            needs_prefix = name.partition(".")[0] in Profile.model_fields
            values[f"{profile}.{name}" if needs_prefix else name] = value
    return values


def set_params(content: Any, changes: ParamOverrides) -> Any:
    """Apply `changes` to the nested `content` in place, and return it. Creates missing blocks."""
    for name, value in changes.items():
        *block_names, key = name.split(".")
        block = content
        for block_name in block_names:
            if not isinstance(block.get(block_name), dict):
                block[block_name] = {}
            block = block[block_name]
        block[key] = value
    return content


def get_param(params: Params, name: str) -> Any:
    """Return the value of the dotted `name`, or None if it is inside a null block."""
    value: Any = params
    for key in name.split("."):
        if value is None:
            return None
        value = getattr(value, key)
    return value


def format_override(name: str, value: Any) -> str:
    """Return `NAME=VALUE` in Hydra's override syntax, which `dvc exp run -S` reads."""
    return f"{name}={_format_hydra_value(value)}"


def _format_hydra_value(value: Any) -> str:
    if isinstance(value, dict):
        items = (f"{key}:{_format_hydra_value(item)}" for key, item in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_format_hydra_value, value)) + "]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[\w-]*/[\w./-]*", value, re.ASCII):  # A simple path needs no quotes.
        return value
    # Backslashes are special only before a quote, an interpolation or the end of the string.
    escaped = re.sub(r'(\\*)("|\$\{|\Z)', _escape_hydra_token, value)
    return f'"{escaped}"'


def _escape_hydra_token(match: re.Match[str]) -> str:
    backslashes, token = match.groups()
    escaped_token = f"\\{token}" if token else ""
    return 2 * backslashes + escaped_token
