"""Skipping a few invalid rows, and stopping if there are many."""

from dataclasses import dataclass, field

from tqdm import tqdm

from tripmark.errors import TripmarkError

MAX_SKIPPED_FRACTION = 0.05


class InvalidRowError(TripmarkError):
    """One row is unusable. The message gives the cause, without the row's position."""


@dataclass
class SkippedRowLog:
    """The reasons for which rows were skipped, with a limit on their fraction."""

    requested_count: int
    read_count: int = 0
    reasons: list[str] = field(default_factory=list)

    def add_row(self, position: str, cause: object) -> None:
        """Record and print a skipped row. Raise as soon as the limit is certain to be exceeded."""
        self.reasons.append(f"{position}: {cause}")
        tqdm.write(f"Skipped {self.reasons[-1]}")
        self.check_limit(max(self.requested_count, self.read_count))

    def check_limit(self, row_count: int) -> None:
        """Raise if more than `MAX_SKIPPED_FRACTION` of `row_count` rows were skipped."""
        if len(self.reasons) > MAX_SKIPPED_FRACTION * row_count:
            raise TripmarkError(
                f"{len(self.reasons):,} rows are unusable, over the limit of "
                f"{MAX_SKIPPED_FRACTION:.0%}. The first is {self.reasons[0]}"
            )
