"""CUDA graphs: capture a function's kernels once, then launch all of them with one call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tripmark.images.tensors import copy_to_device


class CudaGraph:
    """Replays `function` on `device`, without Python's overhead.

    The inputs are tensors or tuples of tensors, and must keep the shapes of the first call. Each
    call overwrites the outputs of the previous one.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self._function = function
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._graph is None:
            self._inputs = tree_map(lambda tensor: tensor.to(self._device, copy=True), inputs)
            self._graph = self._capture()

        for buffer, tensor in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            if tensor.shape != buffer.shape:  # `copy_` would broadcast.
                raise ValueError(
                    f"The CUDA graph was captured for an input of shape {tuple(buffer.shape)}, "
                    f"and received {tuple(tensor.shape)}."
                )
            buffer.copy_(copy_to_device(tensor, self._device))
        self._graph.replay()
        return self._outputs

    def _capture(self) -> torch.cuda.CUDAGraph:
        stream = torch.cuda.Stream(self._device)
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with (
            # The warm-up calls must not consume the random numbers of the first replay.
            torch.random.fork_rng([self._device]),
            # cuDNN's autotuning takes seconds for each shape, so it pays only for a fixed one.
            torch.backends.cudnn.flags(enabled=True, benchmark=True),
            torch.cuda.stream(stream),
        ):
            # Compilation and autotuning cannot be captured.
            self._function(*self._inputs)
            # A host read during capture would leave CUDA in an error state, so detect it first.
            with _raise_on_host_read():
                self._function(*self._inputs)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
        return graph


@contextmanager
def _raise_on_host_read() -> Iterator[None]:
    previous_mode = torch.cuda.get_sync_debug_mode()
    # The public setter prints a warning that the mode is a prototype.
    torch._C._cuda_set_sync_debug_mode(2)
    try:
        yield
    finally:
        torch._C._cuda_set_sync_debug_mode(previous_mode)
