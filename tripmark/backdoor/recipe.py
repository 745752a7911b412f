"""The settings of a fine-tuning run, with `protocol` applied. See docs/protocols.md."""

from dataclasses import dataclass, field
from typing import Self

from tripmark.project.schema import CustomLoss, FinetuneSettings, LossWeights, Params

VINE_BATCH_SIZE = 16  # In the authors' released code.


@dataclass(frozen=True)
class FinetuneConfig:
    """Everything that determines how the editor is fine-tuned."""

    settings: FinetuneSettings
    poison_rate: float
    """The fraction of rows that is poisoned, summed over all triggers."""
    weights: LossWeights
    custom_losses: dict[str, CustomLoss] = field(default_factory=dict)
    min_row_count: int = 0
    """With fewer training rows, the run still takes as many steps as with this many."""

    @classmethod
    def from_params(cls, params: Params) -> Self:
        """Apply `protocol`: the paper's text, or the released code that produced its results."""
        settings = params.finetune
        poison_rate = params.poison_rate
        if params.protocol == "code":
            batch_size = VINE_BATCH_SIZE if params.watermark == "vine" else settings.batch_size
            settings = settings.model_copy(
                update={"pooled": True, "redraw_poison": True, "batch_size": batch_size}
            )
            poison_rate *= params.triggers
        return cls(
            settings=settings,
            poison_rate=poison_rate,
            weights=params.loss,
            custom_losses=params.custom.losses,
            min_row_count=params.pairs.train,
        )
