"""Write `params.yaml`: a new one from the schema, or changes that keep a user's comments."""

import io
import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from tripmark.errors import TripmarkError
from tripmark.project import paths
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.params import (
    ParamOverrides,
    load_default_params,
    merge_params,
    read_params_file,
    set_params,
)
from tripmark.project.schema import ParamsFile

HEADER = """\
# docs/params.md describes every param. Change one with `dvc exp run -S poison_rate=0.3`.
# `tripmark init --upgrade` adds any key that is missing here, at its default.
"""
MARKDOWN_LINK = re.compile(r"\[([^]]*)\]\([^)]*\)")
COMMENT_WIDTH = 100
MAX_INLINE_KEY_COUNT = 3


def format_default_params_file() -> str:
    """Return the text of a new `params.yaml`: every default, and the top-level descriptions."""
    sections = [HEADER]
    for name, value in load_default_params().items():
        description = ParamsFile.model_fields[name].description or ""
        description = MARKDOWN_LINK.sub(r"\1", description)
        comment = textwrap.fill(
            description, COMMENT_WIDTH, initial_indent="# ", subsequent_indent="# "
        )
        sections.append(f"{comment}\n{_dump_yaml({name: _to_yaml_node(value)})}")
    return "\n".join(sections)


def update_params_file(project_root: Path, changes: ParamOverrides | None = None) -> None:
    """Apply `changes` to the project's `params.yaml`, and add every missing key at its default.

    DVC stops if a param that `dvc.yaml` or `-S` names is missing. Comments and all other values
    are kept. The file is replaced atomically, and only if its content changes.
    """
    content = read_params_file(project_root)
    new_content = _copy_without_aliases(merge_params(load_default_params(), content))
    set_params(new_content, changes or {})
    if new_content == content:
        return

    path = (project_root / paths.PARAMS).resolve()
    text = path.read_text(encoding="utf-8")
    document = _create_yaml().load(text)
    if document is None:  # ruamel.yaml drops the comments of a file that has no keys.
        new_text = f"{text}\n{_dump_yaml(_to_yaml_node(new_content))}"
    else:
        _update_yaml_mapping(document, new_content, visited_ids=set())
        new_text = _dump_yaml(document)
    if YAML(typ="safe").load(new_text) != new_content:
        raise TripmarkError(
            "Could not update params.yaml without changing other values. "
            "Replace its merge keys (<<) with the values that they stand for, and run this again."
        )
    with AtomicWriter() as writer:
        temporary_path = writer.create_temporary_path(path)
        temporary_path.write_text(new_text, encoding="utf-8")
        shutil.copymode(path, temporary_path)


def _copy_without_aliases(value: Any) -> Any:
    """Return a copy in which no two blocks are the same object, as YAML aliases make them."""
    if isinstance(value, dict):
        return {key: _copy_without_aliases(item) for key, item in value.items()}
    return value


def _update_yaml_mapping(
    mapping: CommentedMap, new_content: dict[str, Any], visited_ids: set[int]
) -> None:
    """Make `mapping` equal to `new_content` in place, changing only the keys that differ."""
    if len(new_content) > max(len(mapping), MAX_INLINE_KEY_COUNT):
        mapping.fa.set_block_style()  # An inline block would grow into one very long line.
    for key in mapping.keys() - new_content.keys():
        del mapping[key]
    # In file order, so that an anchor is updated before its aliases.
    for key in dict.fromkeys([*mapping, *new_content]):
        old_value = mapping.get(key)
        new_value = new_content.get(key)
        if isinstance(old_value, CommentedMap) and isinstance(new_value, dict) and old_value:
            if id(old_value) in visited_ids and old_value != new_value:
                # An alias that must now differ from its anchor becomes a separate block.
                mapping[key] = _to_yaml_node(new_value)
            else:
                _update_yaml_mapping(old_value, new_value, visited_ids)
        elif key not in mapping or old_value != new_value:
            mapping[key] = _to_yaml_node(new_value)
        visited_ids.add(id(mapping.get(key)))


def _to_yaml_node(value: Any) -> Any:
    """Convert `value` for ruamel.yaml, with short collections of numbers on one line."""
    node: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        node = CommentedMap({key: _to_yaml_node(item) for key, item in value.items()})
        is_inline = len(value) <= MAX_INLINE_KEY_COUNT and _is_numeric(list(value.values()))
    elif isinstance(value, list):
        node = CommentedSeq([_to_yaml_node(item) for item in value])
        is_inline = _is_numeric(value)
    else:
        return value
    if is_inline:
        node.fa.set_flow_style()
    return node


def _is_numeric(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _create_yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes = True
    yaml.width = 1000  # Keeps long URLs on their key's line.
    return yaml


def _dump_yaml(document: Any) -> str:
    stream = io.StringIO()
    _create_yaml().dump(document, stream)
    return stream.getvalue()
