"""Write a key and a target for each trigger, and the MSE threshold that they share."""

from pathlib import Path

from tripmark.backdoor.target_files import save_targets
from tripmark.backdoor.targets import derive_threshold, make_target, select_targets
from tripmark.data.columns import IMAGE_COLUMNS
from tripmark.data.parquet import read_batches
from tripmark.project import paths
from tripmark.project.atomic_write import write_versioned_json
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage
from tripmark.watermarks.keys import select_keys


@stage
def main(context: StageContext, params: Params) -> None:
    sources = select_targets(params.targets, params.local_targets, params.target_count)
    targets = [make_target(source, params.size, params.threshold) for source in sources]
    trigger_targets = [targets[trigger % len(targets)] for trigger in range(params.triggers)]
    save_targets(trigger_targets, context.create_temporary_path(paths.TARGETS))

    keys_content = select_keys(params)
    write_versioned_json(context.create_temporary_path(paths.KEYS), keys_content)
    # The watermark depends only on the first private key, so adding keys does not retrain it.
    first_key_content = {"fingerprints": keys_content.get("fingerprints", [])[:1]}
    write_versioned_json(context.create_temporary_path(paths.FIRST_KEY), first_key_content)

    threshold = params.threshold
    has_local_targets = isinstance(sources[0], Path)
    if has_local_targets:
        batches = read_batches([paths.TRAINING_PAIRS], IMAGE_COLUMNS)
        training_images = (images for batch in batches for images in batch.values())
        threshold = derive_threshold(targets, threshold, training_images)
    write_versioned_json(context.create_temporary_path(paths.THRESHOLD), {"threshold": threshold})
