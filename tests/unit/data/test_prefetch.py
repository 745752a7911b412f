from threading import Event

import pytest

from tripmark.data.prefetch import write_in_background


def test_write_in_background_overlaps_next_item_in_order():
    requested = [Event() for _ in range(4)]
    writes = []

    def iter_items():
        for index in range(3):
            requested[index].set()
            yield index
        requested[3].set()

    def write_item(index):
        is_next_requested = requested[index + 1].wait(timeout=10)
        writes.append((index, is_next_requested))

    write_in_background(write_item, iter_items())
    assert writes == [(0, True), (1, True), (2, True)]


@pytest.mark.parametrize("failing_index", [0, 2])
def test_write_in_background_stops_at_first_error(failing_index):
    attempted_indices = []

    def write_item(index):
        attempted_indices.append(index)
        if index == failing_index:
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        write_in_background(write_item, range(3))
    assert attempted_indices == list(range(failing_index + 1))
