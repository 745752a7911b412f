import json

import pytest

from tests.support.data import encode_image_file, make_pairs, make_params_file
from tests.support.mock_hub import COMMIT
from tests.unit.data.tables import ROWS
from tripmark.data.pair_sources import open_pairs
from tripmark.data.pairs import SPLITS, sample_pairs
from tripmark.data.parquet import read_head
from tripmark.data.photos import HeldOutPhotoIndex
from tripmark.project.schema import Columns, PairSettings

SIZE = (32, 32)


@pytest.fixture
def sample_splits(tmp_path_factory):
    """A function that runs the sample stage's steps and returns each split as one batch.

    Its attribute `skipped` then lists the reasons from summary.json.
    """

    def sample_splits(
        source="generated",
        local=None,
        seed=0,
        train=8,
        test=4,
        test_photos=None,
        table_encoding=None,
        revision=COMMIT,
        **column_names,
    ):
        settings = PairSettings(
            source=source, revision=revision, train=train, validation=3, test=test
        )
        output_directory = tmp_path_factory.mktemp("pairs")
        empty_directory = tmp_path_factory.mktemp("empty")
        columns = Columns(**make_params_file()["columns"] | column_names)
        sources = open_pairs(
            settings, local or empty_directory, columns, SIZE, seed, table_encoding
        )
        held_out = HeldOutPhotoIndex(test_photos or empty_directory, SIZE, seed)
        sample_pairs(sources, settings, held_out, SIZE, seed, output_directory)
        summary = json.loads((output_directory / "summary.json").read_text())
        sample_splits.skipped = summary["skipped"]
        return {split: read_head([output_directory / f"{split}.parquet"], 1000) for split in SPLITS}

    return sample_splits


@pytest.fixture(scope="session")
def images():
    """One distinct image for each of `ROWS`."""
    return make_pairs(len(ROWS), SIZE[0])["original_image"]


@pytest.fixture
def image_directory(tmp_path, images):
    """The files that `ROWS` names, without a table. Each edit is its input's negative."""
    (tmp_path / "in").mkdir()
    for (original_name, edited_name, _), image in zip(ROWS, images, strict=True):
        (tmp_path / original_name).write_bytes(encode_image_file(image, "PNG"))
        (tmp_path / edited_name).write_bytes(encode_image_file(255 - image))
    (tmp_path / ".DS_Store").touch()
    return tmp_path
