"""diffusers' own converter must invert the conversion to the original tensor names."""

import torch
from diffusers import UNet2DConditionModel
from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tripmark.editors.original_names import NETWORK_PREFIX, convert_unet_layer


@settings(max_examples=6)
@given(attention_flags=st.lists(st.booleans(), min_size=1, max_size=4), depth=st.integers(1, 2))
@example(attention_flags=[True, True, True, False], depth=2)  # Stable Diffusion 1.5's layout.
def test_convert_unet_layer_is_inverted_by_diffusers(attention_flags, depth):
    block_prefixes = ["CrossAttn" if has_attention else "" for has_attention in attention_flags]
    with torch.device("meta"):
        unet = UNet2DConditionModel(
            down_block_types=[f"{prefix}DownBlock2D" for prefix in block_prefixes],
            up_block_types=[f"{prefix}UpBlock2D" for prefix in reversed(block_prefixes)],
            block_out_channels=[32 * (index + 1) for index in range(len(block_prefixes))],
            layers_per_block=depth,
        )
    names = list(unet.state_dict())
    layers = {name.rpartition(".")[0] for name in names}

    checkpoint = {}  # Each value is the expected name, in place of a tensor.
    for name in names:
        layer, _, parameter = name.rpartition(".")
        checkpoint[f"{NETWORK_PREFIX}{convert_unet_layer(layer, depth, layers)}.{parameter}"] = name
    assert convert_ldm_unet_checkpoint(checkpoint, unet.config) == {name: name for name in names}
