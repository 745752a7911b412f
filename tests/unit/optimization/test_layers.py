import pytest
import torch
from diffusers.models.upsampling import Upsample2D
from hypothesis import given
from hypothesis import strategies as st

from tripmark.optimization.group_norm import FrozenGroupNorm, SummedGroupNorm
from tripmark.optimization.layers import (
    convert_to_channels_last,
    copy_modules,
    replace_group_norms,
    replace_upsampling,
)
from tripmark.optimization.levels import OptimizationLevel, Workload
from tripmark.optimization.upsampling import TransposedUpsample
from tripmark.optimization.variant import EditorVariant

side_lengths = st.integers(2, 7)


@given(
    group_count=st.integers(1, 4),
    shape=st.lists(side_lengths, min_size=1, max_size=2),
    seed=st.integers(0, 9),
)
def test_replaced_norms_match_torch_in_output_and_gradient(group_count, shape, seed):
    torch.manual_seed(seed)
    norm = torch.nn.GroupNorm(group_count, 3 * group_count)
    for weight in norm.parameters():
        torch.nn.init.normal_(weight)
    features = (3 + torch.randn(2, 3 * group_count, *shape)).requires_grad_()
    output_gradient = torch.randn_like(features)

    def run_layer(layer):
        output = layer(features)
        return output, torch.autograd.grad(output, features, output_gradient)

    for norm_class in (SummedGroupNorm, FrozenGroupNorm):
        torch.testing.assert_close(run_layer(norm_class(norm)), run_layer(norm), atol=1e-3, rtol=0)


@given(
    height=side_lengths,
    width=side_lengths,
    size_deficit=st.sampled_from([None, (0, 0), (1, 0), (1, 1)]),
)
def test_transposed_upsample_matches_diffusers_in_output_and_gradient(height, width, size_deficit):
    torch.manual_seed(height)
    reference = Upsample2D(3, use_conv=True, out_channels=5)
    features = torch.randn(2, 3, height, width, requires_grad=True)
    size = size_deficit and (2 * height - size_deficit[0], 2 * width - size_deficit[1])

    def run_layer(layer):
        output = layer(features, size)
        inputs = [features, *reference.parameters()]
        return output, torch.autograd.grad(output.square().mean(), inputs)

    torch.testing.assert_close(run_layer(TransposedUpsample(reference.conv)), run_layer(reference))


@pytest.mark.parametrize("input_channel_count", [1, 4])
@pytest.mark.parametrize("kernel_size", [1, 3, (1, 3), (3, 1)])
def test_second_conversion_to_channels_last_keeps_address(input_channel_count, kernel_size):
    layer = convert_to_channels_last(torch.nn.Conv2d(input_channel_count, 5, kernel_size))
    weight = layer.weight.detach()
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert convert_to_channels_last(layer).weight.data_ptr() == weight.data_ptr()


def test_replacing_layers_shares_weights_and_leaves_original_unchanged(editor):
    original_classes = [type(layer) for layer in editor.network.modules()]
    network = copy_modules(editor.network)
    replace_group_norms(network, SummedGroupNorm)
    replace_upsampling(network)

    assert set(network.parameters()) == set(editor.network.parameters())
    assert [type(layer) for layer in editor.network.modules()] == original_classes
    removed_classes = set(original_classes) - {type(layer) for layer in network.modules()}
    assert removed_classes == {torch.nn.GroupNorm, Upsample2D}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_weights_match_autocast_and_follow_updates(editor, precision):
    latents = torch.randn(1, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    arguments = (latents, torch.tensor([500]), latents, editor.encode_instruction(["add fog"]))
    variant = EditorVariant(editor, precision, OptimizationLevel.LAYERS, Workload())
    denoise = variant.create_denoiser()
    denoise_with_autocast = editor.denoiser(precision)
    assert variant.get_compute_weight(editor.network.conv_in.weight).itemsize == 2
    initial_output = denoise(*arguments)
    assert initial_output.equal(denoise_with_autocast(*arguments))

    editor.network.conv_in.weight *= 2
    variant.refresh_weights()
    assert denoise(*arguments).equal(denoise_with_autocast(*arguments))
    assert not denoise(*arguments).equal(initial_output)
    assert {weight.dtype for weight in editor.network.parameters()} == {torch.float32}
