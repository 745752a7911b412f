"""`tripmark doctor`: describe this machine, and run the optimized path's self-check on it."""

import platform
import shutil
import subprocess
from collections.abc import Iterator
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch

from tripmark.backdoor.gradients import GradientAccumulator
from tripmark.backdoor.poisoning import TrainingBatch, make_training_batch
from tripmark.backdoor.recipe import FinetuneConfig
from tripmark.data.parquet import Batch, to_batch
from tripmark.data.synthetic import generate_pairs
from tripmark.editors.families import load_editor
from tripmark.editors.interface import Editor
from tripmark.errors import TripmarkError
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.tensors import create_generator
from tripmark.optimization.levels import get_max_level
from tripmark.optimization.optimize import OptimizedFunction
from tripmark.project import paths
from tripmark.project.environment import (
    GIB,
    get_cache_directory,
    has_compiler,
    require_gpu,
    select_device,
)
from tripmark.project.params import validate_params
from tripmark.project.schema import Precision

PACKAGES = ("tripmark", "torch", "diffusers", "transformers", "peft", "accelerate", "dvc")
MINIATURE_EDITOR = Path("models/miniature/editor")
CHECK_ROW_COUNT = 4


class Diagnosis(NamedTuple):
    subject: str
    description: str
    is_ok: bool = True


def iter_diagnoses() -> Iterator[Diagnosis]:
    """Yield the device, driver, compiler, disk and versions, and then each self-check's result."""
    device = select_device()
    yield Diagnosis("Device", _describe_device(device))
    yield Diagnosis("Driver", _describe_driver())
    yield Diagnosis("Compiler", _describe_compiler())
    yield Diagnosis("Project disk", _describe_disk(paths.find_project_root()))
    yield Diagnosis("Cache disk", _describe_disk(get_cache_directory()))
    versions = ", ".join(f"{package} {version(package)}" for package in PACKAGES)
    yield Diagnosis("Versions", f"Python {platform.python_version()}, {versions}")
    yield from _iter_self_checks(device)


def _describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        memory = f"{free_bytes / GIB:.1f} of {total_bytes / GIB:.1f} GiB free"
        return (
            f"{torch.cuda.get_device_name(device)}, {memory} ({torch.cuda.device_count()} visible)"
        )

    description = f"{device.type}, {torch.get_num_threads()} threads."
    try:
        require_gpu(0)
    except TripmarkError as error:
        return f"{description} The paper profile would stop: {error}"
    return description


def _describe_driver() -> str:
    torch_build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU only"
    driver = "no NVIDIA driver"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        result = subprocess.run(query, capture_output=True, text=True)
        if result.returncode == 0 and result.stdout.strip():
            driver = f"NVIDIA {result.stdout.split()[0]}"
    return f"{driver}; torch is built for {torch_build}"


def _describe_compiler() -> str:
    if has_compiler():
        return "a C compiler, Python's headers and Triton are installed"
    return "missing, so a GPU runs uncompiled. Install gcc, python3-dev and a CUDA build of torch"


def _describe_disk(directory: Path) -> str:
    directory = directory.resolve()
    existing_directory = next(path for path in (directory, *directory.parents) if path.exists())
    return f"{shutil.disk_usage(existing_directory).free / GIB:.0f} GiB free in {directory}"


def _iter_self_checks(device: torch.device) -> Iterator[Diagnosis]:
    """Run one training step and one edit of the miniature, at the paper's precision on a GPU."""
    precision: Precision = "bf16" if device.type == "cuda" else "fp32"
    params = validate_params({"demo": {"finetune": {"batch_size": CHECK_ROW_COUNT}}})
    editor = load_editor(_find_miniature_editor())
    pairs = to_batch(list(islice(generate_pairs(params.size, 0), CHECK_ROW_COUNT)))
    yield Diagnosis("Highest level", str(get_max_level(device)))

    batch_editor = BatchEditor(editor, params.sampler, precision, seed=0)
    batch_editor.edit(pairs["original_image"], pairs["edit_prompt"], range(CHECK_ROW_COUNT))
    yield _describe_self_check("Sampling", batch_editor.denoise)

    batch = _make_training_batch(editor, pairs)
    config = FinetuneConfig.from_params(params)
    accumulator = GradientAccumulator(editor, config, precision, params.size)
    accumulator.compute(batch)
    yield _describe_self_check("Training", accumulator.backward)


def _describe_self_check(subject: str, function: OptimizedFunction) -> Diagnosis:
    description = f"level {function.level}"
    if function.relative_error is not None:
        description += f", relative error {function.relative_error:.1g} from the eager path"
    if function.has_fallen_back:
        description += ". A faster level failed, for the reason above"
    return Diagnosis(subject, description, is_ok=not function.has_fallen_back)


def _make_training_batch(editor: Editor, pairs: Batch) -> TrainingBatch:
    """Make a batch whose poisoned half has unmarked inputs, which is enough for a self-check."""
    encode = editor.encoder()
    input_latents = encode(pairs["original_image"])[:, 0]
    edits = {
        "posterior": encode(pairs["edited_image"]),
        "pixels": torch.from_numpy(pairs["edited_image"]).to(editor.device),
    }
    (prompt_embeds,) = editor.encode_instruction(pairs["edit_prompt"])
    rows = edits | {"original": input_latents, "marked": input_latents, "text_0": prompt_embeds}
    poisoned = torch.arange(CHECK_ROW_COUNT) % 2 == 0
    return make_training_batch(
        editor, rows, targets=edits, poisoned=poisoned, cross_noising=0, rng=create_generator(0)
    )


def _find_miniature_editor() -> Path:
    """Return the miniature inside an installed wheel, or else that of a clone."""
    library_directory = Path(__file__).parents[1]
    packaged_editor = library_directory / "template" / MINIATURE_EDITOR
    if packaged_editor.exists():
        return packaged_editor
    return library_directory.parent / MINIATURE_EDITOR
