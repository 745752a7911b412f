"""Selecting the source of editing pairs. Every source yields rows with the same column names."""

from collections.abc import Iterable
from pathlib import Path

from tripmark.data.hub_pairs import iter_hub_pairs
from tripmark.data.local_pairs import open_local_pairs
from tripmark.data.parquet import Row
from tripmark.data.synthetic import generate_pairs
from tripmark.images.pixels import Size
from tripmark.project import paths
from tripmark.project.schema import GENERATED, Columns, PairSettings
from tripmark.project.user_files import list_user_files

Sources = dict[str, Iterable[Row]]
"""Rows by split name. A split that is absent is derived from `train`."""


def open_pairs(
    settings: PairSettings,
    local: str | Path,
    columns: Columns,
    size: Size,
    seed: int,
    table_encoding: str | None = None,
) -> Sources:
    """Open the pairs. Local tables are parsed now, but no image is read or downloaded yet.

    Args:
        settings: The `pairs` block, whose `source` is "generated" or a data set on the hub.
        local: The value of `local_pairs`. If it holds files, they replace that source.
        columns: The source's names for our columns.
        size: The (height, width) of generated pairs.
        seed: The seed of generated pairs.
        table_encoding: The encoding of local tables and captions, or None for the defaults.
    """
    local_files = list_user_files(local, "local_pairs")
    if local_files:
        root = paths.get_workspace_root() / local
        return open_local_pairs(root, local_files, columns, table_encoding)
    if settings.source == GENERATED:
        return {"train": generate_pairs(size, seed)}
    return {"train": iter_hub_pairs(settings.source, settings.revision, columns)}
