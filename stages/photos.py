"""Collect the watermark's training photos. A pretrained one is checked on generated images."""

from tripmark.data.photos import HeldOutPhotoIndex, collect_photos
from tripmark.project import paths
from tripmark.project.schema import GENERATED, TRAIN, Params
from tripmark.project.stage import StageContext, stage
from tripmark.watermarks.phases import count_required_photos


@stage
def main(context: StageContext, params: Params) -> None:
    is_trained = params.method.source == TRAIN
    collect_photos(
        source=params.photos.source if is_trained else GENERATED,
        count=count_required_photos(params),
        local=params.local_photos if is_trained else None,
        held_out=HeldOutPhotoIndex(params.test_photos, params.size, params.data_seed),
        size=params.size,
        seed=params.data_seed,
        path=context.create_temporary_path(paths.PHOTOS),
    )
