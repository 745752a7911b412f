"""Pairs from a data set on the hub, downloaded one shard at a time and only as far as needed."""

import json
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.constants import ENDPOINT

from tripmark.data.columns import ColumnMap, match_columns, rename_columns
from tripmark.data.downloads import (
    LOGIN_HINT,
    describe_hub_error,
    download_snapshot,
    get_cached_path,
)
from tripmark.data.parquet import Row
from tripmark.data.tables import iter_parquet_rows
from tripmark.errors import TripmarkError
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.schema import Columns

LOCAL_COPY_HINT = "To use a local copy, set local_pairs to a directory of its files."
SHARD_FORMATS = ("parquet", "arrow", "webdataset")  # These hold the images' bytes.


def iter_hub_pairs(repository: str, revision: str | None, columns: Columns) -> Iterator[Row]:
    """Yield the rows of the `train` split. Shards stay in the hub's cache, so a rerun resumes.

    Args:
        repository: The data set's name on the hub.
        revision: A commit, tag or branch. None is the default branch.
        columns: The data set's names for our columns.
    """
    url = f"{ENDPOINT}/datasets/{repository}"
    try:
        commit = download_snapshot(repository, ["README.md"], revision, repo_type="dataset").name
        shard_format, shard_names = _list_shards(repository, commit, url)
        for shard_name in shard_names:
            shard = huggingface_hub.hf_hub_download(
                repository, shard_name, repo_type="dataset", revision=commit
            )
            if shard_format == "parquet":
                yield from iter_parquet_rows(Path(shard), columns)
            else:
                yield from _iter_other_rows(Path(shard), shard_format, columns)
    except TripmarkError:
        raise
    except Exception as error:  # datasets, the hub client and its HTTP library share no base class.
        raise TripmarkError(
            f"pairs.source: {describe_hub_error(url, error)} {LOCAL_COPY_HINT}"
        ) from None


def _list_shards(repository: str, commit: str, url: str) -> tuple[str, list[str]]:
    """Return the format and the file names of the `train` split, from a cache if possible."""
    index_path = get_cached_path(f"{url}/{commit}/train-shards.json")
    if not index_path.exists():
        index = _resolve_shards(repository, commit, url)
        with AtomicWriter(concurrent=True) as writer:
            writer.create_temporary_path(index_path).write_text(json.dumps(index))
    shard_format, shard_names = json.loads(index_path.read_text())
    return shard_format, shard_names


def _resolve_shards(repository: str, commit: str, url: str) -> tuple[str, list[str]]:
    """Resolve the files through `datasets`, which knows the hub's naming conventions."""
    import datasets  # Slow to import.

    try:
        builder = datasets.load_dataset_builder(repository, revision=commit)
    except datasets.exceptions.DatasetNotFoundError as error:
        raise TripmarkError(
            f"pairs.source: could not read {url} ({error}). If it is gated, accept its terms on "
            f"that page, then {LOGIN_HINT}. {LOCAL_COPY_HINT}"
        ) from None
    except ValueError as error:
        raise TripmarkError(
            f"pairs.source: could not read {url} ({error}). {LOCAL_COPY_HINT}"
        ) from None
    if builder.name not in SHARD_FORMATS or "train" not in builder.config.data_files:
        raise TripmarkError(
            f"pairs.source: {url} has no train split in one of the formats "
            f"{', '.join(SHARD_FORMATS)}. {LOCAL_COPY_HINT}"
        )
    shard_urls = builder.config.data_files["train"]
    return builder.name, [shard_url.partition(f"@{commit}/")[2] for shard_url in shard_urls]


def _iter_other_rows(shard: Path, shard_format: str, columns: Columns) -> Iterator[Row]:
    import datasets  # Slow to import.

    builder = datasets.load_dataset_builder(shard_format, data_files=str(shard))
    column_map: ColumnMap = {}
    for index, record in enumerate(builder.as_streaming_dataset("train").decode(False)):
        column_map = column_map or match_columns(list(record), columns, shard)
        yield rename_columns(record, column_map) | {"position": f"{shard.name}, row {index}"}
