"""Tables of pairs for the tests. Every instruction ends in its row's index."""

import csv
import json

from tests.support.data import encode_image_file

HEADER = ["original_image_file_name", "edited_image_file_name", "edit_prompt"]
ROWS = [
    [f"in/Café {index}.PNG", f"{index}.jpg", f'=make it "déjà, vu"; {index}'] for index in range(22)
]
ALL_ROWS = {"train": 99, "test": 99}


def write_csv(directory, rows, encoding="utf-8", name="metadata.csv", **dialect):
    with (directory / name).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def write_jsonl(path, rows):
    lines = (json.dumps(dict(zip(HEADER, row, strict=True))) for row in rows)
    path.write_text("\n".join(lines))


def write_png(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_image_file(pixels, "PNG"))


def get_row_indices(splits):
    """Return the sorted indices that end each split's instructions."""
    return {
        split: sorted(int(prompt.split()[-1]) for prompt in batch["edit_prompt"])
        for split, batch in splits.items()
    }


def collect_column(splits, name):
    """Return one column of all splits, in the order of the source."""
    values_by_id = {}
    for batch in splits.values():
        values_by_id.update(zip(batch["id"], batch[name], strict=True))
    return [values_by_id[row_id] for row_id in sorted(values_by_id)]
