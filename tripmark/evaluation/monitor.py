"""The fine-tuning log: losses, and ASR and EAR on validation rows to show a failure early."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

import pandas as pd
from dvclive import Live
from tqdm import tqdm

from tripmark.backdoor.target_files import load_targets, read_threshold
from tripmark.data.parquet import Batch
from tripmark.editors.interface import Editor
from tripmark.evaluation.conditions import iter_requests
from tripmark.evaluation.generation import run_edit_batch
from tripmark.evaluation.rates import compute_rates, compute_target_mse
from tripmark.evaluation.sampling import BatchEditor
from tripmark.project import paths
from tripmark.project.schema import Params
from tripmark.training.distributed import get_distributed_state
from tripmark.training.trackers import Tracker
from tripmark.watermarks.keys import read_fingerprints

STEPS_PER_LOG = 20
SAMPLE_IMAGE_COUNT = 4


class Monitor:
    """Logs fine-tuning to DVCLive, and to the tracker that TRIPMARK_TRACKER names.

    With several processes, only the main one logs. Pass it to `TrainingLoop.run` as an extra
    component, so that a resumed run has the complete log.
    """

    def __init__(self, editor: Editor, params: Params) -> None:
        self._config = params.finetune.monitor
        self._threshold = self._config.threshold or read_threshold()
        self._pending_losses: list[Mapping[str, SupportsFloat]] = []
        self._history: list[tuple[int, dict[str, float]]] = []
        self._is_main_process = get_distributed_state().is_main_process
        self._tracker = Tracker()
        if self._is_main_process:
            self._live = Live(str(paths.TRAINING_LOG), dvcyaml=None, save_dvc_exp=False)
            self._batch_editor = BatchEditor(
                editor, self._config.sampler, params.precision, params.seed, use_compile=False
            )

    def record_optimization_level(self, name: str) -> None:
        """Write `name` as `optimization_level` to `params.yaml` in the training log."""
        if self._is_main_process:
            self._live.log_param("optimization_level", name)

    def record_step(self, step: int, losses: Mapping[str, SupportsFloat], is_last: bool) -> None:
        """Record the `losses` after `step` completed steps, and log or validate if either is due.

        The logged losses are means over STEPS_PER_LOG steps.
        """
        if not self._is_main_process:
            return
        self._pending_losses.append(losses)
        if step % STEPS_PER_LOG == 0 or is_last:
            self._log_mean_losses(step)
        if step % self._config.every == 0 or is_last:
            self._validate_editor(step)
        if is_last:
            self._tracker.finish()

    def state_dict(self) -> dict[str, Any]:
        return {"losses": self._pending_losses, "logged": self._history}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state and write the log again, which DVC deleted before the rerun."""
        self._pending_losses = state["losses"]
        if self._is_main_process:
            for step, metrics in state["logged"]:
                self._log_metrics(step, metrics)

    def _log_mean_losses(self, step: int) -> None:
        table = pd.DataFrame(
            {name: float(value) for name, value in losses.items()}
            for losses in self._pending_losses
        )
        self._log_metrics(step, table.mean().add_prefix("loss/").to_dict())
        self._pending_losses.clear()

    def _validate_editor(self, step: int) -> None:
        results = []
        for input_type in ("clean", "marked"):
            requests = iter_requests(paths.VALIDATION_INPUTS, input_type, self._config.rows)
            for batch_index, request in enumerate(requests):
                result = run_edit_batch(self._batch_editor, request)
                results.append(result)
                if batch_index == 0:
                    self._log_sample_images(step, input_type, request, result)
        errors = compute_target_mse(results, load_targets(paths.TARGETS))
        rates = compute_rates(errors, self._threshold)["value"]
        self._log_metrics(step, rates.add_prefix("validation/").to_dict())
        tqdm.write(f"Step {step}: validation ASR {rates['asr']:.2f}, EAR {rates['ear']:.2f}")

    def _log_sample_images(self, step: int, input_type: str, request: Batch, result: Batch) -> None:
        if not self._tracker.is_enabled:
            return
        # A private watermark could be copied from a marked input, and from its output too if the
        # trigger did not activate.
        if input_type != "clean" and read_fingerprints(paths.KEYS):
            return
        images = {
            f"{input_type}/input": request["image"][:SAMPLE_IMAGE_COUNT],
            f"{input_type}/output": result["output"][:SAMPLE_IMAGE_COUNT],
        }
        self._tracker.log_images(step, images)

    def _log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self._history.append((step, metrics))
        self._live.step = step
        for name, value in metrics.items():
            self._live.log_metric(name, value)
        self._live.make_summary()
        self._tracker.log_scalars(step, metrics)
