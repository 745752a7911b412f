"""What a digest needs to know about a Python module. The module is parsed, and never run."""

import ast
import hashlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from tripmark.errors import TripmarkError
from tripmark.project.hashing import HashCache

# Dict literals from a name to "module:Class", of which a run imports only the selected entry.
REGISTRY_NAMES = ("METHODS", "FAMILIES")
IMPORT_PATH = re.compile(r"(\w[\w.]*):\w+")


class ModuleSummary(NamedTuple):
    """The result of parsing one module.

    Attributes:
        code_hash: The SHA-256 of its syntax tree, which omits comments, docstrings and layout.
        imports: The names that it imports, also through "module:name" strings. A relative import
            keeps its leading dots, and a name may be that of an attribute rather than a module.
        registries: The module of each entry, by the registry's name and the entry's name.
        strings: Its one-line string literals, some of which may name data files.
    """

    code_hash: str
    imports: list[str]
    registries: dict[str, dict[str, str]]
    strings: list[str]


def summarize_module(file: Path, cache: HashCache) -> ModuleSummary:
    """Parse `file`, or return the cached summary of the same content."""
    key = f"summary {cache.hash_file(Path(__file__))} {cache.hash_file(file)}"
    summary = cache.get_or_compute(key, lambda: json.dumps(_parse_module(file)))
    return ModuleSummary(*json.loads(summary))


def _parse_module(file: Path) -> ModuleSummary:
    try:
        tree = ast.parse(file.read_bytes(), file.name)
    except (SyntaxError, ValueError) as error:
        raise TripmarkError(f"Could not parse {file}: {error}") from None
    code_hash = hashlib.sha256(json.dumps(_serialize_node(tree)).encode()).hexdigest()
    registries = _find_registries(tree)
    registered_modules = {module for entries in registries.values() for module in entries.values()}

    imports: set[str] = set()
    strings: set[str] = set()
    skipped_nodes: set[ast.expr] = set()
    for node in ast.walk(tree):  # Breadth first, so a node precedes its children.
        match node:
            case ast.Import(aliases):
                imports.update(alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                prefix = "." * level + (f"{module}." if module else "")
                imports.update(prefix + alias.name for alias in aliases)
            case ast.Expr(value) if _is_docstring(node):
                skipped_nodes.add(value)
            case ast.Call(ast.Name("open"), [path, ast.Constant(str(mode)), *_]) if "r" not in mode:
                skipped_nodes.add(path)  # An output, such as a log.
            case ast.Constant(str(text)) if node not in skipped_nodes and "\n" not in text:
                strings.add(text)
                import_path = IMPORT_PATH.fullmatch(text)
                if import_path and import_path[1] not in registered_modules:
                    imports.add(import_path[1])
    return ModuleSummary(code_hash, sorted(imports), registries, sorted(strings))


def _serialize_node(node: Any) -> Any:
    """Convert a syntax tree to JSON values, without its docstrings.

    Unlike in `ast.dump`, empty fields are omitted, because each Python version adds some.
    """
    if isinstance(node, list):
        return [_serialize_node(child) for child in node if not _is_docstring(child)]
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = {
        name: _serialize_node(value) for name, value in ast.iter_fields(node) if value is not None
    }
    return [type(node).__name__, {name: value for name, value in fields.items() if value}]


def _is_docstring(node: Any) -> bool:
    match node:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


def _find_registries(tree: ast.Module) -> dict[str, dict[str, str]]:
    registries: dict[str, dict[str, str]] = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Dict(keys, values)) if name in REGISTRY_NAMES:
                registries[name] = {}
                for entry in zip(keys, values, strict=True):
                    match entry:
                        case ast.Constant(str(key)), ast.Constant(str(import_path)):
                            registries[name][key] = import_path.partition(":")[0]
    return registries
