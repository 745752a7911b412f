"""Conservative estimates of the disk space that runs need."""

from collections.abc import Iterable

from tripmark.project.schema import GENERATED, Params
from tripmark.report.paper import is_miniature
from tripmark.watermarks.phases import count_required_photos

# The sizes of the saved fp32 weights.
MINIATURE_BYTES = 21e6
FULL_SIZE_EDITOR_BYTES = 4.3e9
ADAPTER_BYTES_PER_RANK = 7e6
WATERMARK_BYTES = {"stegastamp": 23e6, "rosteals": 320e6, "vine": 4.4e9}

MODEL_DOWNLOAD_BYTES = 6.3e9
PAIR_DOWNLOAD_BYTES = 450e3
PHOTO_DOWNLOAD_BYTES = 120e3
PHOTO_COMPRESSION_RATIO = 5
CHECKPOINT_TO_WEIGHTS_RATIO = 2.4


def estimate_run_bytes(params: Params) -> float:
    """Estimate the peak disk use of one run in the workspace, downloads included."""
    editor_bytes = _estimate_editor_bytes(params)
    total = 2 * estimate_study_bytes([params])  # The outputs, and their copies in DVC's cache.
    total += editor_bytes  # models/editor repeats models/finetuned.
    if not params.trained_editor.source:
        # While a checkpoint is written, the previous one still exists.
        total += 2 * CHECKPOINT_TO_WEIGHTS_RATIO * editor_bytes
    if params.pairs.source != GENERATED:
        total += _count_pairs(params) * PAIR_DOWNLOAD_BYTES
    if params.photos.source != GENERATED:
        total += count_required_photos(params) * PHOTO_DOWNLOAD_BYTES
    if not is_miniature(params):
        total += MODEL_DOWNLOAD_BYTES
    return total


def estimate_study_bytes(runs: Iterable[Params]) -> float:
    """Estimate what `runs` add to DVC's cache. Outputs that several runs share count once."""
    shared_bytes: dict[object, float] = {}
    unshared_bytes = 0.0
    for params in runs:
        image_bytes = 3 * params.resolution**2
        row_count = _count_pairs(params)
        photo_bytes = count_required_photos(params) * image_bytes / PHOTO_COMPRESSION_RATIO
        shared_bytes["pairs", params.data_seed] = 2 * row_count * image_bytes + photo_bytes

        watermark_key = get_watermark_cache_key(params)
        shared_bytes[watermark_key] = _estimate_watermark_bytes(params)

        finetune = params.finetune
        tensor_key = (params.triggers, finetune.decoys, finetune.distortion, finetune.framing)
        tensor_bytes = _count_images_per_cached_row(params) * row_count * image_bytes
        shared_bytes[watermark_key, tensor_key] = tensor_bytes

        unshared_bytes += _estimate_editor_bytes(params)
        unshared_bytes += _count_generated_images(params) * image_bytes
    return unshared_bytes + sum(shared_bytes.values())


def get_watermark_cache_key(params: Params) -> tuple[object, ...]:
    """Return a key that is equal for runs that share one trained watermark."""
    return params.watermark, repr(params.method), params.seed


def _count_pairs(params: Params) -> int:
    return params.pairs.train + params.pairs.validation + params.pairs.test


def _estimate_watermark_bytes(params: Params) -> float:
    return MINIATURE_BYTES if is_miniature(params) else WATERMARK_BYTES.get(params.watermark, 0)


def _estimate_editor_bytes(params: Params) -> float:
    if is_miniature(params):
        return MINIATURE_BYTES
    if params.finetune.lora_rank:
        return params.finetune.lora_rank * ADAPTER_BYTES_PER_RANK
    return FULL_SIZE_EDITOR_BYTES


def _count_images_per_cached_row(params: Params) -> int:
    """Return the size of one row of `precompute`'s outputs, in uncompressed images."""
    image_count = 4
    if params.finetune.decoys:
        image_count += 1
    if params.finetune.distortion or params.finetune.framing:
        image_count += 3
    if params.finetune.framing:
        image_count += 10
    return image_count


def _count_generated_images(params: Params) -> int:
    """Return the size of the outputs of `generate` and `stress`, in uncompressed images."""
    stress = params.stress
    stress_count = 25 * stress.rows + 17 * stress.framed_rows + 8 * stress.stock_rows
    return 5 * params.pairs.test + 16 * params.distorted_rows + stress_count
