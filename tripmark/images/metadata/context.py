"""The option and the log that all of one file's metadata filters share."""

from dataclasses import dataclass, field

LOCATION = "its location"
THUMBNAIL = "its thumbnail"
MAKER_NOTES = "its maker's notes"
SECOND_EXIF = "its second copy of EXIF, which may hold a location"
C2PA_CREDENTIALS = "its C2PA credentials"


@dataclass
class FilterContext:
    """The state of filtering one file.

    Attributes:
        keep_location: Whether coordinates and place names stay in the copy.
        dropped: Describes each item that was removed, in order and without repeats.
    """

    keep_location: bool = False
    dropped: list[str] = field(default_factory=list)

    def record_drop(self, description: str) -> None:
        if description not in self.dropped:
            self.dropped.append(description)

    @property
    def has_dropped_location(self) -> bool:
        """If true, vendor data must go too, because it may repeat the location in any format."""
        return LOCATION in self.dropped
