"""Loading a single-file checkpoint, as ComfyUI and AUTOMATIC1111 store them, into an editor."""

from pathlib import Path
from typing import Any

from diffusers.loaders.single_file_utils import SingleFileComponentError
from safetensors.torch import load_file
from torch import Tensor

from tripmark.editors.interface import Editor
from tripmark.editors.lora_files import select_by_prefix
from tripmark.editors.original_names import NETWORK_PREFIX, TEXT_ENCODER_PREFIX, VAE_PREFIX
from tripmark.editors.pipelines import format_load_error
from tripmark.editors.sources import BASE_OPTION_HINT
from tripmark.errors import TripmarkError

# A quantized checkpoint's weights are wrong without these tensors, which diffusers ignores.
QUANTIZATION_SUFFIXES = (".weight_scale", ".scale_weight", ".comfy_quant")
# Other layouts of a complete pipeline, whose VAE and text encoder would be ignored.
UNSUPPORTED_PREFIXES = ("vae.", "text_encoders.", "conditioner.", "cond_stage_model.model.")


def load_checkpoint_file(editor: Editor, path: Path) -> None:
    """Replace the weights of `editor` with those in `path`.

    `editor` is the checkpoint's base. It supplies the configs, the tokenizer and the scheduler,
    and the VAE and text encoder if `path` holds only the network.
    """
    tensors = load_file(path)
    try:
        for name in tensors:
            if name.endswith(QUANTIZATION_SUFFIXES):
                raise ValueError(f"quantized weights are not supported ({name}).")
            if name.startswith(UNSUPPORTED_PREFIXES):
                raise ValueError(f"the tensor {name} belongs to an unsupported layout.")
        _load_tensors(editor, tensors)
    except (ValueError, RuntimeError, KeyError, OSError) as error:
        raise TripmarkError(
            f"Could not load the single weights file {path} into a "
            f"{type(editor.pipeline).__name__}: {format_load_error(error)} "
            f"If it belongs to another base, name that {BASE_OPTION_HINT}"
        ) from None


def _load_tensors(editor: Editor, tensors: dict[str, Tensor]) -> None:
    pipeline = editor.pipeline
    if editor.network is not None:
        network_tensors = select_by_prefix(tensors, NETWORK_PREFIX) or tensors
        _load_diffusers_model(pipeline, editor.network_name, network_tensors, NETWORK_PREFIX)

    vae_tensors = select_by_prefix(tensors, VAE_PREFIX)
    if editor.vae is not None and vae_tensors:
        _load_diffusers_model(pipeline, "vae", vae_tensors, VAE_PREFIX)

    text_tensors = select_by_prefix(tensors, TEXT_ENCODER_PREFIX)
    if pipeline.text_encoder is not None and text_tensors:
        text_tensors = {
            name.removeprefix("text_model."): tensor for name, tensor in text_tensors.items()
        }
        _copy_weights(pipeline.text_encoder, "text_encoder", text_tensors)


def _load_diffusers_model(
    pipeline: Any, model_name: str, tensors: dict[str, Tensor], prefix: str
) -> None:
    """Load `tensors`, under either diffusers' or the original names, into a pipeline's model."""
    model = getattr(pipeline, model_name)
    if not tensors.keys() >= model.state_dict().keys():
        if model_name != "transformer":  # diffusers expects FLUX.2 names without the prefix.
            tensors = {prefix + name: tensor for name, tensor in tensors.items()}
        try:
            converted_model = type(model).from_single_file(
                tensors, config=str(pipeline.name_or_path), subfolder=model_name, dtype=model.dtype
            )
        except SingleFileComponentError:
            raise ValueError(f"it has no tensor of the {model_name}.") from None
        tensors = converted_model.state_dict()
    _copy_weights(model, model_name, tensors)


def _copy_weights(model: Any, model_name: str, tensors: dict[str, Tensor]) -> None:
    for name in model.state_dict():
        if name not in tensors or tensors[name].is_meta:
            raise ValueError(f"it lacks the tensor {name} of the {model_name}.")
    model.load_state_dict(tensors, strict=False)
