"""Reading and writing in a background thread, so that a model does not wait for I/O."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")


def prefetch_items(items: Iterable[Item]) -> Iterator[Item]:
    """Yield `items`, producing the next while the caller uses this one. No item may be None."""
    iterator = iter(items)
    with ThreadPoolExecutor(1) as pool:
        next_item = pool.submit(next, iterator, None)
        while (item := next_item.result()) is not None:
            next_item = pool.submit(next, iterator, None)
            yield item


def write_in_background(write: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Call `write` on each item in order, in a thread, while this thread produces the next."""
    pending_write: Future[object] | None = None
    with ThreadPoolExecutor(1) as pool:
        for item in items:
            if pending_write:
                pending_write.result()
            pending_write = pool.submit(write, item)
        if pending_write:
            pending_write.result()
