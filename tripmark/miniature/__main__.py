"""`python -m tripmark.miniature` pretrains the tiny models on generated collages."""

import argparse
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from safetensors.torch import load_file, save_file

from tripmark.editors.families import load_editor
from tripmark.editors.interface import Editor
from tripmark.errors import handle_user_errors
from tripmark.miniature.clip import pretrain_clip, save_clip
from tripmark.miniature.editor import pretrain_editor
from tripmark.miniature.examples import Examples, generate_examples
from tripmark.miniature.klein import pretrain_klein
from tripmark.miniature.proxy_editor import DEFAULT_VAE, pretrain_proxy_editor
from tripmark.project.atomic_write import AtomicWriter
from tripmark.project.environment import select_device

EXAMPLE_COUNT = 16_000
MINIATURE_DIRECTORY = Path("models/miniature")
SHIPPED_MODELS = ("editor", "clip", "klein")
PROXY_EDITOR = "stand-in"


def retrain(
    output_directory: Path,
    seed: int,
    model_names: Sequence[str] = SHIPPED_MODELS,
    vae_source: str = DEFAULT_VAE,
) -> None:
    """Pretrain each of `model_names`, and save it under that name in `output_directory`.

    klein and the proxy editor reuse components of the tiny editor: the one in `output_directory`
    if it exists, or else the project's. `vae_source` is the proxy editor's VAE.
    """
    device = select_device()

    @cache
    def get_examples() -> Examples:
        return generate_examples(EXAMPLE_COUNT, seed)

    def load_tiny_editor() -> Editor:
        if (output_directory / "editor").exists():
            return load_editor(output_directory / "editor")
        return load_editor(MINIATURE_DIRECTORY / "editor")

    def pretrain_model(name: str, directory: Path) -> None:
        if name == "editor":
            pretrain_editor(get_examples(), seed, device).save(directory)
        elif name == "clip":
            save_clip(pretrain_clip(get_examples(), seed, device), directory)
        elif name == "klein":
            pretrain_klein(get_examples(), load_tiny_editor().pipeline.vae, seed).save(directory)
        else:
            pretrain_proxy_editor(load_tiny_editor(), seed, vae_source).save(directory)

    for name in (*SHIPPED_MODELS, PROXY_EDITOR):  # In dependency order.
        if name not in model_names:
            continue
        with AtomicWriter() as writer:
            temporary_path = writer.create_temporary_path(output_directory / name)
            pretrain_model(name, temporary_path)
            if name in SHIPPED_MODELS:
                convert_to_half_precision(temporary_path)


def convert_to_half_precision(directory: Path) -> None:
    """Rewrite the weights in fp16. The configs still say fp32, so all components load in fp32."""
    for file in directory.rglob("*.safetensors"):
        weights = {
            name: weight.half() if weight.is_floating_point() else weight
            for name, weight in load_file(file).items()
        }
        save_file(weights, file, metadata={"format": "pt"})


def main() -> None:
    parser = argparse.ArgumentParser("python -m tripmark.miniature", description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*SHIPPED_MODELS, PROXY_EDITOR],
        default=SHIPPED_MODELS,
        help=f"The models to pretrain. {PROXY_EDITOR} is a proxy editor at 256 px.",
    )
    parser.add_argument(
        "--out", type=Path, default=MINIATURE_DIRECTORY, help="The output directory."
    )
    parser.add_argument("--seed", type=int, default=0, help="The seed of the data and the weights.")
    parser.add_argument(
        "--vae", default=DEFAULT_VAE, help="The proxy editor's VAE: a hub name or a directory."
    )
    arguments = parser.parse_args()
    with handle_user_errors():
        retrain(arguments.out, arguments.seed, arguments.only, arguments.vae)


if __name__ == "__main__":
    main()
