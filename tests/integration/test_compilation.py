"""What the compiler traces for dynamic shapes. No kernel is built."""

import torch
from diffusers import UNet2DConditionModel

from tests.support.data import MINIATURE
from tripmark.editors.families import load_editor
from tripmark.editors.lora import add_adapter, unfreeze_trainable_weights
from tripmark.images.tensors import create_generator
from tripmark.optimization.levels import OptimizationLevel, Workload
from tripmark.optimization.variant import EditorVariant
from tripmark.project.schema import Source


def create_compiled_variant(editor):
    workload = Workload(has_dynamic_shapes=True)
    return EditorVariant(editor, "fp32", OptimizationLevel.COMPILE, workload)


def assert_same_gradients(actual_output, expected_output, inputs, atol=1e-4):
    actual = torch.autograd.grad(actual_output.square().mean(), inputs)
    expected = torch.autograd.grad(expected_output.square().mean(), inputs)
    torch.testing.assert_close(actual, expected, atol=atol, rtol=1e-3)


def test_unet_depth_and_image_sizes_add_no_graph(editor, graphs):
    graph_counts = []
    for depth, sizes in ((1, [(4, 4)]), (3, [(4, 4), (8, 6), (5, 7)])):
        torch.manual_seed(0)
        editor.network = UNet2DConditionModel.from_config(
            editor.network.config,
            block_out_channels=[8, 8],
            layers_per_block=depth,
            down_block_types=["DownBlock2D"] * 2,
            up_block_types=["UpBlock2D"] * 2,
        ).eval()
        weights = unfreeze_trainable_weights(editor)
        denoise = create_compiled_variant(editor).create_denoiser()
        for batch_size, size in enumerate(sizes, 2):
            noisy, inputs = torch.randn(2, batch_size, 4, *size)
            timesteps = torch.arange(batch_size)
            text = torch.randn(batch_size, 9, 32)
            expected = editor.network(torch.cat([noisy, inputs], 1), timesteps, text).sample
            assert_same_gradients(denoise(noisy, timesteps, inputs, (text,)), expected, weights)
            graph_counts.append(len(graphs))

    assert graph_counts == [5, 5, 5, 5]  # Three norms, a transformer block and a kernel.
    assert not any("conv" in graph.code for graph in graphs)  # It would fix the image size.


def test_decoder_compiles_no_convolution(editor, graphs):
    decode = create_compiled_variant(editor).create_decoder()
    latents = torch.randn(2, 4, 3, 5, generator=create_generator(0)).requires_grad_()
    expected = editor.vae.decode(latents / editor.latent_scale).sample
    assert_same_gradients(decode(latents), expected, latents, atol=1e-6)
    assert graphs
    assert not any("conv" in graph.code for graph in graphs)


def test_klein_image_sizes_add_no_graph(graphs):
    klein = load_editor(MINIATURE / "klein")
    add_adapter(klein, Source(source=str(MINIATURE / "klein"), revision=None), 4, seed=0)
    weights = unfreeze_trainable_weights(klein)
    text = klein.encode_instruction(["add fog"] * 2)
    denoise = create_compiled_variant(klein).create_denoiser()

    graph_counts = []
    for side_length in (2, 3, 4, 5):
        generator = create_generator(side_length)
        latents = torch.randn(2, 16, side_length, side_length, generator=generator)
        arguments = (latents, torch.tensor([5, 900]), latents, text)
        assert_same_gradients(denoise(*arguments), klein.denoiser("fp32")(*arguments), weights)
        graph_counts.append(len(graphs))
    assert graph_counts == [2, 2, 2, 2]  # One for each block class.
