"""Selecting, downloading, checking and hashing the files of a diffusers pipeline directory.

This module imports neither torch nor diffusers, so that `plan` stays fast.
"""

import hashlib
import json
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from tripmark.data.downloads import compute_sha256, resolve_model_directory
from tripmark.errors import TripmarkError

MODEL_INDEX = "model_index.json"
MODEL_CARD = "README.md"
LOCAL_COPY_HINT = f"name the directory that holds its {MODEL_INDEX} as the editor's source."

ALL_COMPONENTS = frozenset({"vae", "text_encoder", "network"})
# Maps a model's subdirectory to its name in `ALL_COMPONENTS`.
MODEL_COMPONENTS = {
    "vae": "vae",
    "text_encoder": "text_encoder",
    "unet": "network",
    "transformer": "network",
}
UNUSED_SUBDIRECTORIES = ("safety_checker", "feature_extractor", "image_encoder")
CONFIG_FILE_NAMES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "scheduler_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
# A weights file of each class has one of these tensors, unless its names are prefixed.
EXPECTED_TENSOR_NAMES = {
    "UNet2DConditionModel": ("conv_in.weight",),
    "Flux2Transformer2DModel": ("x_embedder.weight",),
    "AutoencoderKL": ("encoder.conv_in.weight",),
    "AutoencoderKLFlux2": ("encoder.conv_in.weight",),
    "CLIPTextModel": ("final_layer_norm.weight", "text_model.final_layer_norm.weight"),
    "Qwen3ForCausalLM": ("model.norm.weight", "norm.weight"),
}
LFS_POINTER_PREFIX = b"version https://git-lfs"
ZIP_PREFIX = b"PK"


@dataclass(frozen=True)
class WeightFormat:
    """A way to store a model's weights. diffusers reads `bin` files with `weights_only=True`."""

    variant: str | None
    extension: str

    def list_patterns(self) -> list[str]:
        """Return the glob patterns of the weights file and of its shards."""
        suffix = f".{self.variant}" if self.variant else ""
        stems = ("diffusion_pytorch_model", "pytorch_model", "model")
        return [
            f"{stem}{suffix}{shard}.{self.extension}" for stem in stems for shard in ("", "-0*")
        ]

    @property
    def index_pattern(self) -> str:
        suffix = f".{self.variant}" if self.variant else ""
        return f"*model.{self.extension}.index{suffix}.json"

    def list_files(self, directory: Path) -> list[Path]:
        """Return the weights files of this format in `directory`, without the shard index."""
        return sorted(file for pattern in self.list_patterns() for file in directory.glob(pattern))


# In order of preference. A Hub repository may hold all of them, and only one is downloaded.
WEIGHT_FORMATS = (
    WeightFormat(None, "safetensors"),
    WeightFormat(None, "bin"),
    WeightFormat("fp16", "safetensors"),
    WeightFormat("fp16", "bin"),
)


def find_weight_format(directory: Path) -> WeightFormat | None:
    """Return the preferred format among the weights files in `directory`, if it has any."""
    for weight_format in WEIGHT_FORMATS:
        if weight_format.list_files(directory):
            return weight_format
    return None


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or raise an error that names the file."""
    _reject_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise TripmarkError(f"Invalid file {path}: expected a complete JSON object.")
    return content


def read_component_classes(directory: Path) -> dict[str, tuple[str, str]]:
    """Return the library and class name of each subdirectory that the pipeline loads."""
    classes = {}
    for name, entry in read_json_object(directory / MODEL_INDEX).items():
        match entry:
            case [str(library), str(class_name)] if name.isidentifier():
                if name not in UNUSED_SUBDIRECTORIES:
                    classes[name] = (library, class_name)
    return classes


def resolve_pipeline_directory(
    source: str | Path, revision: str | None, components: Collection[str] = ALL_COMPONENTS
) -> Path:
    """Return the local directory of the pipeline `source`, after checking its files.

    Args:
        source: A directory, or a Hub repository, of which only the files in use are downloaded.
        revision: The repository's branch, tag or commit. None selects the default branch.
        components: The members of `ALL_COMPONENTS` whose weights are required.

    Raises:
        TripmarkError: If a required file is missing or unreadable.
    """
    directory = resolve_model_directory(source, [MODEL_INDEX], LOCAL_COPY_HINT, revision)
    classes = read_component_classes(directory)
    model_names = [name for name in classes if MODEL_COMPONENTS.get(name) in components]
    if not Path(source).is_dir():
        _download_files(source, revision, classes, model_names)
    for name, (_, class_name) in classes.items():
        _check_config_files(directory / name)
        if name in model_names:
            _check_model_weights(directory / name, class_name)
    return directory


def list_model_files(directory: Path) -> list[Path]:
    """Return the files that loading the pipeline in `directory` reads, and no others."""
    files = [directory / MODEL_INDEX]
    for name in read_component_classes(directory):
        files += _list_config_files(directory / name)
        weight_format = find_weight_format(directory / name)
        if weight_format is not None:
            files += weight_format.list_files(directory / name)
            files += (directory / name).glob(weight_format.index_pattern)
    return sorted(files)


def compute_model_sha256(directory: Path) -> str:
    """Return the SHA-256 of the names and contents of `list_model_files(directory)`.

    Adapters store this value, so its definition must not change.
    """
    lines = []
    for file in list_model_files(directory):
        stat = file.stat()
        file_state = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        file_sha256 = _compute_file_sha256(file.resolve(), file_state)
        lines.append(f"{file.relative_to(directory).as_posix()} {file_sha256}\n")
    return hashlib.sha256("".join(sorted(lines)).encode()).hexdigest()


def read_tensor_names(path: Path) -> list[str]:
    """Return the tensor names of a safetensors file, after validating its header and length."""
    _reject_lfs_pointer(path)
    try:
        with safe_open(path, framework="numpy") as weights:
            return list(weights.keys())
    except SafetensorError as error:
        raise TripmarkError(
            f"Invalid file {path}: it is truncated or not in safetensors format ({error})."
        ) from None


def is_stored_in_bfloat16(directory: Path) -> bool:
    """Return whether the text encoder's config declares bfloat16, as the published klein's does."""
    config = read_json_object(directory / "text_encoder" / "config.json")
    return config.get("dtype", config.get("torch_dtype")) == "bfloat16"


@cache
def _compute_file_sha256(path: Path, _file_state: tuple[int, ...]) -> str:
    """Hash `path` once per process. `_file_state` invalidates the cache when the file changes."""
    return compute_sha256(path)


def _download_files(
    source: str | Path, revision: str | None, names: Collection[str], model_names: list[str]
) -> None:
    """Download the config files of `names`, and the weights of `model_names` in one format."""
    patterns = [MODEL_CARD]
    patterns += [f"{name}/{file_name}" for name in names for file_name in CONFIG_FILE_NAMES]
    for weight_format in WEIGHT_FORMATS:
        weight_patterns = [*weight_format.list_patterns(), weight_format.index_pattern]
        patterns += [f"{name}/{pattern}" for name in model_names for pattern in weight_patterns]
        directory = resolve_model_directory(
            source, [], LOCAL_COPY_HINT, revision, optional=patterns
        )
        model_names = [
            name for name in model_names if not weight_format.list_files(directory / name)
        ]
        if not model_names:
            return


def _list_config_files(directory: Path) -> list[Path]:
    return [directory / name for name in CONFIG_FILE_NAMES if (directory / name).is_file()]


def _check_config_files(directory: Path) -> None:
    """Check the config and vocabulary files of the component in `directory`."""
    files = _list_config_files(directory)
    for file in files:
        _reject_lfs_pointer(file)
        if file.suffix == ".json":
            read_json_object(file)

    # Each entry lists alternative sets of files. transformers loads a tokenizer that lacks them
    # without an error, and that tokenizer then encodes every instruction wrongly.
    requirements: list[list[tuple[str, ...]]] = []
    if directory.name in MODEL_COMPONENTS:
        requirements.append([("config.json",)])
    elif directory.name == "scheduler":
        requirements.append([("scheduler_config.json",)])
    elif directory.name == "tokenizer":
        requirements.append([("tokenizer_config.json",)])
        requirements.append(
            [
                ("tokenizer.json",),
                ("vocab.json", "merges.txt"),
                ("tokenizer.model",),
                ("spiece.model",),
            ]
        )
    file_names = {file.name for file in files}
    for alternatives in requirements:
        if not any(file_names.issuperset(required) for required in alternatives):
            raise TripmarkError(
                f"The editor's {directory.name} is incomplete: "
                f"{directory / alternatives[0][0]} is missing."
            )


def _check_model_weights(directory: Path, class_name: str) -> None:
    """Check that the weights in `directory` are readable, and named as `class_name` expects."""
    weight_format = find_weight_format(directory)
    if weight_format is None:
        raise TripmarkError(f"{directory.parent} lacks the weights of {directory.name}.")
    files = weight_format.list_files(directory)
    _check_shards(directory, weight_format)

    if weight_format.extension == "bin":
        for file in files:
            _check_bin_file(file)
        return
    tensor_names = [name for file in files for name in read_tensor_names(file)]
    if any(".base_layer." in name for name in tensor_names):
        raise TripmarkError(
            f"The weights in {directory} were saved with LoRA layers attached. "
            "Call unload_lora_weights() after fuse_lora(), and save the pipeline again."
        )
    expected_names = EXPECTED_TENSOR_NAMES.get(class_name)
    if expected_names and set(expected_names).isdisjoint(tensor_names):
        raise TripmarkError(
            f"The weights in {directory} are not named as {class_name} expects: "
            f"{expected_names[0]} is missing, and the first names are {tensor_names[:2]}."
        )


def _check_shards(directory: Path, weight_format: WeightFormat) -> None:
    for index_file in directory.glob(weight_format.index_pattern):
        shard_names = read_json_object(index_file).get("weight_map", {}).values()
        for shard_name in sorted(set(shard_names)):
            if not (directory / shard_name).is_file():
                raise TripmarkError(f"{directory / shard_name} is missing: {index_file} lists it.")


def _check_bin_file(path: Path) -> None:
    _reject_lfs_pointer(path)
    if _has_prefix(path, ZIP_PREFIX) and not zipfile.is_zipfile(path):
        raise TripmarkError(f"Invalid file {path}: it is truncated.")


def _reject_lfs_pointer(path: Path) -> None:
    if _has_prefix(path, LFS_POINTER_PREFIX):
        raise TripmarkError(
            f"{path} is a Git LFS pointer, not the file's content. Run `git lfs pull` in its clone."
        )


def _has_prefix(path: Path, prefix: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(prefix)) == prefix
    except OSError as error:
        raise TripmarkError(f"Could not read {path}: {error.strerror}.") from None
