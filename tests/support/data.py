import io
from copy import deepcopy
from pathlib import Path
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from ruamel.yaml import YAML

from tripmark.data.parquet import to_batch
from tripmark.data.synthetic import generate_pair
from tripmark.project.params import load_default_params, set_params, validate_params

ROOT = Path(__file__).parents[2]
MINIATURE = ROOT / "models/miniature"
CPU = torch.device("cpu")


def make_params_file(changes=None):
    """Return the default params, with `changes` by dotted name."""
    return set_params(deepcopy(load_default_params()), changes or {})


def make_params(changes=None):
    return validate_params(make_params_file(changes))


def make_pairs(count, side=64):
    """Return generated pairs as one batch."""
    rows = [generate_pair((side, side), seed=99, row=row) for row in range(count)]
    return {"id": list(range(count))} | to_batch(rows)


def encode_image_file(pixels, image_format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


def write_hub_data_set(directory, shards, rows, side=48):
    """Write the layout of timbrooks/instructpix2pix-clip-filtered, with row indices in captions."""
    (directory / "data").mkdir(parents=True)
    for shard in range(shards):
        table = []
        for index in range(shard * rows, (shard + 1) * rows):
            row = generate_pair((side, side), seed=7, row=index)
            row["original_prompt"] += f" {index}"
            for name in ("original_image", "edited_image"):
                row[name] = {
                    "bytes": encode_image_file(row[name], quality=100),
                    "path": "nowhere.jpg",
                }
            table.append(row)
        name = f"train-{shard:05}-of-{shards:05}-{shard * 7919:016x}.parquet"
        pq.write_table(pa.Table.from_pylist(table), directory / "data" / name)
    columns = [
        {"name": name, "dtype": "image" if name.endswith("image") else "string"} for name in row
    ]
    split = {"name": "train", "num_bytes": 1, "num_examples": shards * rows}
    with (directory / "README.md").open("w") as readme:
        readme.write("---\n")
        YAML().dump({"dataset_info": {"features": columns, "splits": [split]}}, readme)
        readme.write("---\n")


def write_mirflickr_zip(path, photos):
    with ZipFile(path, "w") as archive:
        for index, photo in enumerate(photos):
            archive.writestr(f"images/{index // 10000}/{index}.jpg", encode_image_file(photo))
