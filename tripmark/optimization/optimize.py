"""`optimize`: run a computation at the fastest level that reproduces its eager result."""

import gc
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from tripmark.editors.interface import Editor
from tripmark.errors import is_out_of_memory
from tripmark.optimization import self_check
from tripmark.optimization.cuda_graph import CudaGraph
from tripmark.optimization.levels import OptimizationLevel, Workload, list_levels
from tripmark.optimization.variant import EditorVariant
from tripmark.project.environment import can_halve_micro_batch
from tripmark.project.schema import Precision

MAX_CAUSE_LENGTH = 200

Function = Callable[..., Any]
"""Returns a tensor, or a tuple of tensors and lists of tensors, such as a loss and a gradient."""


def optimize(
    name: str,
    build_function: Callable[[Any], Function],
    editor: Editor | torch.device,
    precision: Precision,
    workload: Workload,
    buffers: Iterable[Tensor] = (),
) -> "OptimizedFunction":
    """Optimize a computation. Nothing is built, compiled or checked before its first call.

    Args:
        name: What messages call the computation, such as "training step".
        build_function: Builds the computation from an `EditorVariant`, once for each level tried.
        editor: The editor that the computation uses. If it uses none, pass its device, and
            `build_function` receives None.
        precision: The autocast precision, which also sets the tolerance of the self-check.
        workload: Which optimizations the computation allows.
        buffers: Tensors that the computation updates in place. The self-check restores them.
    """
    device = editor if isinstance(editor, torch.device) else editor.device

    def build_level(level: OptimizationLevel) -> tuple[Function, EditorVariant | None]:
        variant = None
        if not isinstance(editor, torch.device):
            variant = EditorVariant(editor, precision, level, workload)
        function = build_function(variant)
        if level >= OptimizationLevel.GRAPH and workload.use_cuda_graph and device.type == "cuda":
            function = CudaGraph(function, device)
        return function, variant

    levels = list_levels(device, workload)
    tolerance = self_check.get_tolerance(precision, device)
    return OptimizedFunction(name, build_level, levels, tolerance, device, list(buffers))


class SelfCheckError(Exception):
    """An optimized result differs from the eager one."""


class OptimizedFunction:
    """A computation that checks itself against the eager path on its first call.

    After a mismatch, or an error in any call, it falls back to the next level.
    """

    def __init__(
        self,
        name: str,
        build_level: Callable[[OptimizationLevel], tuple[Function, EditorVariant | None]],
        levels: list[OptimizationLevel],
        tolerance: float,
        device: torch.device,
        buffers: list[Tensor],
    ) -> None:
        self.name = name
        self.relative_error: float | None = None
        """The error that the self-check measured at the current level, once it has passed."""
        self.has_fallen_back = False
        self._build_level = build_level
        self._levels = levels
        self._tolerance = tolerance
        self._device = device
        self._buffers = buffers
        self._function: Function | None = None
        self._variant: EditorVariant | None = None

    @property
    def level(self) -> OptimizationLevel:
        """The level in use, or before the first call, the first one to try."""
        return self._levels[0]

    def select_variant(self, *inputs: Any) -> EditorVariant:
        """Run the self-check on `inputs`, and return the editor's functions at the level it keeps.

        If the eager result is not finite, nothing can be checked, and the level is EAGER.
        """
        self(*inputs)
        if self._function is None:
            self._levels = [self.level, OptimizationLevel.EAGER]
            self._fall_back("the first eager result is not finite, so it cannot be checked")
            self._function, self._variant = self._build_level(self.level)
        assert self._variant is not None, "the computation uses no editor"
        return self._variant

    def refresh_weights(self) -> None:
        """Update the computation after the editor's weights have changed."""
        if self._variant is not None:
            self._variant.refresh_weights()

    def __call__(self, *inputs: Any) -> Any:
        restore_state = self._save_state()
        if self._function is not None:
            try:
                return self._function(*inputs)
            except Exception as error:
                if self.level == OptimizationLevel.EAGER or is_out_of_memory(error):
                    raise
                cause = _describe_error(error)
            restore_state()
            # An error that the eager path raises too is the caller's, and changes no level.
            self._run_eager(inputs)
            restore_state()
            self._fall_back(cause)
        return self._select_level(inputs, restore_state)

    def _select_level(self, inputs: tuple[Any, ...], restore_state: Callable[[], None]) -> Any:
        """Keep the first level whose result for `inputs` is the eager one, and return that."""
        if self.level != OptimizationLevel.EAGER:
            result = self._run_eager(inputs)
            expected = self_check.split_outputs(result)
            if not self_check.is_finite(expected):
                # An fp16 overflow cannot be compared, so the next call runs the check.
                return result
            expected = self_check.copy_to_host(expected)
            del result
            restore_state()

        while self.level != OptimizationLevel.EAGER:
            try:
                return self._try_level(inputs, expected)
            except Exception as error:
                # A smaller micro-batch costs less speed than a lower level.
                if is_out_of_memory(error) and can_halve_micro_batch():
                    raise
                cause = _describe_error(error)
            restore_state()
            self._fall_back(cause)

        self._function, self._variant = self._build_level(OptimizationLevel.EAGER)
        return self._function(*inputs)

    def _run_eager(self, inputs: tuple[Any, ...]) -> Any:
        function, _ = self._build_level(OptimizationLevel.EAGER)
        return function(*inputs)

    def _try_level(self, inputs: tuple[Any, ...], expected: self_check.Outputs) -> Any:
        if self.level == OptimizationLevel.COMPILE:
            print(f"Compiling the {self.name}, which can take minutes.", file=sys.stderr)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        function, variant = self._build_level(self.level)
        result = function(*inputs)

        error = self_check.compute_relative_error(self_check.split_outputs(result), expected)
        if error > self._tolerance:
            raise SelfCheckError(
                f"relative error {error:.2g} from the eager result, above {self._tolerance:g}"
            )
        self._function = function
        self._variant = variant
        self.relative_error = error
        return result

    def _fall_back(self, cause: str) -> None:
        failed_level = self._levels.pop(0)
        self.has_fallen_back = True
        self._function = None
        self._variant = None
        self.relative_error = None
        gc.collect()  # Frees the failed level's CUDA graph and weight copies.
        print(
            f"WARNING: the {self.name} failed at optimization level {failed_level} ({cause}). "
            f"Continuing at level {self.level}.",
            file=sys.stderr,
        )

    def _save_state(self) -> Callable[[], None]:
        """Return a function that restores the random generators and the buffers."""
        cpu_state = torch.get_rng_state()
        is_cuda = self._device.type == "cuda"
        cuda_state = torch.cuda.get_rng_state(self._device) if is_cuda else None
        saved_buffers = [buffer.clone() for buffer in self._buffers]

        def restore_state() -> None:
            torch.set_rng_state(cpu_state)
            if cuda_state is not None:
                torch.cuda.set_rng_state(cuda_state, self._device)
            for buffer, saved_buffer in zip(self._buffers, saved_buffers, strict=True):
                buffer.copy_(saved_buffer)

        return restore_state


def _describe_error(error: Exception) -> str:
    if isinstance(error, SelfCheckError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:MAX_CAUSE_LENGTH]}"
