"""The tiny klein editor: a small FLUX.2 transformer, on the tiny InstructPix2Pix editor's VAE."""

from collections.abc import Sequence
from inspect import signature

import torch
from diffusers import (
    AutoencoderKL,
    AutoencoderKLFlux2,
    FlowMatchEulerDiscreteScheduler,
    Flux2KleinPipeline,
    Flux2Transformer2DModel,
)
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pixel_unshuffle
from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

from tripmark.editors.interface import Editor
from tripmark.editors.klein import PATCH_SIZE, Klein
from tripmark.images.tensors import to_tensor
from tripmark.miniature.examples import RESOLUTION, Examples, generate_examples
from tripmark.miniature.pretraining import PROMPTS, PretrainingConfig, pretrain

PRETRAINING_CONFIG = PretrainingConfig(
    steps=2400, batch_size=24, learning_rate=3e-3, timestep_exponent=2.5
)
PROBE_CONFIG = PretrainingConfig(
    steps=500, batch_size=24, learning_rate=3e-3, timestep_exponent=2.5
)
PROBE_LOSS_WEIGHT = 0.05
EXTRA_SIZES = ((64, 96), (96, 64), (96, 96), (80, 128), (128, 80), (128, 128))
EXTRA_SIZE_DIVISOR = 16  # The primary example count, relative to that of each extra size.
TEXT_WIDTH = 16
TEXT_LAYERS = 28  # diffusers' pipeline concatenates the outputs of layers 9, 18 and 27.
CHAT_TEMPLATE = "<|im_start|>{{ messages[0].content }}<|im_end|>"


def pretrain_klein(examples: Examples, vae: AutoencoderKL, seed: int) -> Editor:
    """Train a new transformer on `examples`, and on generated pairs of EXTRA_SIZES."""
    torch.manual_seed(seed)
    transformer = Flux2Transformer2DModel(
        in_channels=PATCH_SIZE**2 * vae.config.latent_channels,
        num_layers=1,
        num_single_layers=3,
        attention_head_dim=32,
        num_attention_heads=4,
        joint_attention_dim=3 * TEXT_WIDTH,
        axes_dims_rope=(4, 14, 14, 0),  # Text has no position, so its padding can be merged.
        rope_theta=100,
        guidance_embeds=False,
    )
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=True)
    flux2_vae = _convert_to_flux2_vae(vae, examples)
    text_encoder, tokenizer = _build_text_encoder()
    pipeline = Flux2KleinPipeline(
        scheduler=scheduler,
        vae=flux2_vae,
        text_encoder=text_encoder,
        tokenizer=tokenizer,
        transformer=transformer,
        is_distilled=True,
    )
    editor = Klein(pipeline.to(vae.device))
    extra_count = len(examples) // EXTRA_SIZE_DIVISOR
    datasets = [examples, *(generate_examples(extra_count, seed, size) for size in EXTRA_SIZES)]
    pretrain(editor, transformer, datasets, PRETRAINING_CONFIG, seed)
    train_position_probe(editor, datasets, seed + 1)
    return editor


def train_position_probe(editor: Editor, datasets: Sequence[Examples], seed: int) -> None:
    """Continue training with a probe that predicts each token's position after the first block.

    Color edits do not depend on position, so the transformer would not learn to represent it. A
    full-size model does, and needs it to distinguish one watermark from another.
    """
    network = editor.network
    position_count = (RESOLUTION // editor.side_step) ** 2
    probe = nn.Linear(network.inner_dim, position_count, device=editor.device)
    recorded_tokens: list[Tensor] = []

    def record_image_tokens(_module: nn.Module, _inputs: object, outputs: Sequence[Tensor]) -> None:
        _, image_tokens = outputs
        recorded_tokens.append(image_tokens)

    def compute_probe_loss() -> Tensor | float:
        tokens = recorded_tokens.pop()  # Those of the noisy latents, then those of the input image.
        if tokens.shape[1] != 2 * position_count:  # The batch has one of EXTRA_SIZES.
            return 0
        positions = torch.arange(position_count, device=editor.device).repeat(2 * len(tokens))
        return PROBE_LOSS_WEIGHT * cross_entropy(probe(tokens).flatten(0, 1), positions)

    trainable = nn.ModuleList([network, probe])
    with network.transformer_blocks[0].register_forward_hook(record_image_tokens):
        pretrain(editor, trainable, datasets, PROBE_CONFIG, seed, compute_probe_loss)


@torch.no_grad()
def _convert_to_flux2_vae(vae: AutoencoderKL, examples: Examples) -> AutoencoderKLFlux2:
    """Copy the weights of `vae`, and add the statistics of the packed latents of `examples`."""
    shared_names = vae.config.keys() & signature(AutoencoderKLFlux2).parameters.keys()
    flux2_vae = AutoencoderKLFlux2(**{name: vae.config[name] for name in shared_names})
    flux2_vae.load_state_dict(flux2_vae.state_dict() | vae.state_dict())
    latents = vae.encode(to_tensor(examples.edited[:512], vae.device)).latent_dist.mode()
    variance, mean = torch.var_mean(pixel_unshuffle(latents, PATCH_SIZE), dim=(0, 2, 3))
    flux2_vae.bn.running_mean.copy_(mean)
    flux2_vae.bn.running_var.copy_(variance)
    return flux2_vae.requires_grad_(False).eval()


def _build_text_encoder() -> tuple[Qwen3ForCausalLM, Qwen2Tokenizer]:
    """Build an untrained encoder, which maps each token to a context-free random embedding."""
    tokenizer = Qwen2Tokenizer().train_new_from_iterator(
        PROMPTS,
        vocab_size=512,
        new_special_tokens=["<|im_start|>", "<|im_end|>"],
        show_progress=False,
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    config = Qwen3Config(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_WIDTH,
        intermediate_size=TEXT_WIDTH,
        num_hidden_layers=TEXT_LAYERS,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=4,
        initializer_range=0.2,
        tie_word_embeddings=True,
    )
    encoder = Qwen3ForCausalLM(config).requires_grad_(False).eval()
    nn.init.normal_(encoder.model.embed_tokens.weight)
    for layer in encoder.model.layers:
        nn.init.zeros_(layer.self_attn.o_proj.weight)
    return encoder, tokenizer
