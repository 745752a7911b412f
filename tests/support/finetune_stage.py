"""A program that fine-tunes the tiny editor on the tensors in `cache`, and saves its weights."""

from pathlib import Path

import torch

from tripmark.training.launcher import launch_processes


def finetune_editor(cache_directory):
    """Return the UNet's weights after three steps, as one vector."""
    # Imported here, so that the process that only starts the launcher does not load diffusers.
    from tests.support.data import MINIATURE
    from tests.support.training import finetune, make_finetune_config
    from tripmark.editors.families import load_editor

    editor = load_editor(MINIATURE / "editor")
    finetune(editor, cache_directory, make_finetune_config(0.3, epochs=1))
    return torch.nn.utils.parameters_to_vector(
        parameter.detach().contiguous() for parameter in editor.network.parameters()
    )


if __name__ == "__main__":
    from tripmark.training.distributed import get_distributed_state

    launch_processes(__spec__.name)
    state = get_distributed_state()
    weights = finetune_editor(Path("cache"))
    torch.save(weights, f"weights-{state.process_index}-of-{state.num_processes}.pt")
    state.destroy_process_group()
