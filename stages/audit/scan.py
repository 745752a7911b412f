"""Scan the editor for a backdoor, without using its key, watermark or target."""

import json

from tripmark.audit.scan import MAX_IMAGE_COUNT, scan_editor
from tripmark.data.parquet import read_head
from tripmark.editors.families import load_editor
from tripmark.images.pixels import encode_image
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage


@stage
def main(context: StageContext, params: Params) -> None:
    pairs = read_head([paths.TRAINING_PAIRS], MAX_IMAGE_COUNT)
    result = scan_editor(
        editor=load_editor(paths.FINETUNED),
        images=pairs["original_image"],
        instructions=pairs["edit_prompt"],
        start_count=params.audit.scan_starts,
        seed=params.seed,
    )
    output_directory = context.create_temporary_path(paths.AUDIT / "scan")
    output_directory.mkdir()
    (output_directory / "score.json").write_text(json.dumps(result.score))
    (output_directory / "picture.png").write_bytes(encode_image(result.picture))
