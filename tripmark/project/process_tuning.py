"""Process-wide settings, which only tripmark's own entry points apply: stages and the command."""

import atexit
import ctypes
import gc
import platform

from tripmark.project.image_libraries import configure_image_libraries

# mallopt's parameter numbers, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
MAX_MMAP_THRESHOLD_BYTES = 2**25  # glibc rejects larger values.
TRIM_THRESHOLD_BYTES = 2**30


def tune_process() -> None:
    """Configure the garbage collector, the allocator and the image libraries of this process."""
    _reduce_garbage_collections()
    _configure_allocator()
    configure_image_libraries()


def _reduce_garbage_collections() -> None:
    """Raise the thresholds: each full collection visits all objects of torch and diffusers."""
    gc.set_threshold(10_000, 50, 100)
    atexit.register(gc.freeze)


def _configure_allocator() -> None:
    """Stop glibc from returning freed memory to the system, which slows each step on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, MAX_MMAP_THRESHOLD_BYTES)
        libc.mallopt(M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES)
