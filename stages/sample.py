"""Split the editing pairs into training, validation and test rows."""

from tripmark.data.pair_sources import open_pairs
from tripmark.data.pairs import sample_pairs
from tripmark.data.photos import HeldOutPhotoIndex
from tripmark.images.resize_modes import get_max_side_length
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.project.stage import StageContext, stage


@stage
def main(context: StageContext, params: Params) -> None:
    max_side_length = get_max_side_length(params.resolution, params.finetune.framing)
    sources = open_pairs(
        params.pairs,
        local=params.local_pairs,
        columns=params.columns,
        size=(max_side_length, max_side_length),
        seed=params.data_seed,
        table_encoding=params.table_encoding,
    )
    sample_pairs(
        sources,
        settings=params.pairs,
        held_out=HeldOutPhotoIndex(params.test_photos, params.size, params.data_seed),
        size=params.size,
        seed=params.data_seed,
        output_directory=context.create_temporary_path(paths.PAIRS),
        max_side_length=max_side_length,
    )
