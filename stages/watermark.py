"""Train, load or reuse the watermark, and check that it decodes the keys that it embeds."""

from functools import partial
from pathlib import Path

from tripmark.editors.families import load_editor
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.training.checkpoint import open_checkpoint_directory
from tripmark.watermarks.keys import derive_watermark_seed, find_key_file, load_keys
from tripmark.watermarks.methods import (
    copy_stored_watermark,
    load_or_train_watermark,
    save_watermark,
)
from tripmark.watermarks.storage import find_source_watermark
from tripmark.watermarks.training import train_watermark
from tripmark.watermarks.weights import encrypt_weights


def _create_watermark(context: StageContext, params: Params, output_directory: Path) -> None:
    seed = derive_watermark_seed(params.seed, params.key_file)
    load_vae = partial(
        load_editor, params.editor.source, params.editor.revision, components=("vae",)
    )
    with open_checkpoint_directory(context) as checkpoint_directory:
        train = partial(
            train_watermark, paths.PHOTOS, load_vae, params.precision, checkpoint_directory
        )
        watermark = load_or_train_watermark(
            params.watermark, params.method, paths.PHOTOS, seed, train
        )
        save_watermark(watermark, output_directory)


@stage
def main(context: StageContext, params: Params) -> None:
    output_directory = context.create_temporary_path(paths.WATERMARK)
    key_file = find_key_file(params.key_file)
    private_keys = load_keys(key_file) if key_file else None
    stored = find_source_watermark(params.method.source)
    if stored:
        copy_stored_watermark(stored.directory, output_directory, private_keys, paths.PHOTOS)
    else:
        _create_watermark(context, params, output_directory)
    if private_keys is not None:
        encrypt_weights(output_directory, private_keys)
