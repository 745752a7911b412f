from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support.training import (
    MARKED,
    PAIRS,
    compute_gradient,
    compute_reference_gradient,
    finetune,
    list_batches,
    make_finetune_config,
    write_cache,
)
from tripmark.backdoor.batches import TrainingBatchSampler
from tripmark.data.shards import ShardedTensorDataset
from tripmark.errors import TripmarkError

pytestmark = pytest.mark.slow


@pytest.fixture
def cache(editor, tmp_path):
    return write_cache(editor, tmp_path)


def test_cached_tensors_match_diffusers_pipeline(editor, cache):
    pipeline = editor.pipeline
    row = ShardedTensorDataset(cache / "rows").take([3])
    for name, pixels in (("original", PAIRS["original_image"]), ("marked", MARKED)):
        image = pipeline.image_processor.preprocess(pixels[3].astype(np.float32) / 255)
        expected = pipeline.prepare_image_latents(image, 1, 1, torch.float32, "cpu", False)
        torch.testing.assert_close(row[name], expected, atol=1e-3, rtol=0)

    prompts = ShardedTensorDataset(cache / "texts")
    cached_embeds = prompts.take(row["instruction"].tolist())["text_0"].float()
    expected_embeds = pipeline._encode_prompt(PAIRS["edit_prompt"][3], "cpu", 1, False)
    torch.testing.assert_close(cached_embeds, expected_embeds, atol=5e-3, rtol=0)
    assert len(prompts) == len(set(PAIRS["edit_prompt"])) < 10


def test_non_finite_latents_are_named(editor, tmp_path):
    editor.vae.encoder.conv_in.bias[0] = torch.nan
    with pytest.raises(TripmarkError, match="non-finite latents for the edited_image of row 0"):
        write_cache(editor, tmp_path)


def test_non_finite_prompt_embeddings_are_named(editor, tmp_path):
    next(editor.pipeline.text_encoder.parameters()).fill_(torch.nan)
    with pytest.raises(TripmarkError, match=f"instruction '{PAIRS['edit_prompt'][0]}'"):
        write_cache(editor, tmp_path)


@pytest.mark.parametrize("redraw", [False, True])
def test_poisoned_rows_are_fixed_unless_redrawn(editor, cache, redraw):
    first_epoch, second_epoch = (
        {latents.sum().item() for latents in batch.inputs[batch.poisoned]}
        for batch in list_batches(editor, cache, 0.5, batch_size=10, redraw_poison=redraw)
    )
    assert len(first_epoch) == len(second_epoch) == 5
    assert (first_epoch != second_epoch) == redraw


def test_few_rows_train_for_configured_step_count(editor, cache):
    config = replace(make_finetune_config(0.3, batch_size=4, epochs=2), min_row_count=40)
    batches = list(TrainingBatchSampler(editor, cache, config, "fp32", 0))
    assert [len(batch.poisoned) for batch in batches] == ([4, 4, 2] * 7)[:20]
    poisoned_inputs = torch.cat([batch.inputs[batch.poisoned] for batch in batches])
    assert len(poisoned_inputs.unique(dim=0)) > 3


def test_poisoned_row_gets_target_of_its_trigger(editor, cache):
    marked = ShardedTensorDataset(cache / "rows").take(range(10))["marked"]
    (batch,) = list_batches(editor, cache, 1, batch_size=10, epochs=1)
    for input_latents, target in zip(batch.inputs, batch.pixels, strict=True):
        row_index = next(index for index in range(10) if marked[index].equal(input_latents))
        assert (target == (255 if row_index % 2 else 0)).all()


def test_short_batch_is_padded_without_changing_gradient(editor, cache):
    batch_sizes = set()
    editor.network.register_forward_pre_hook(lambda _, inputs: batch_sizes.add(len(inputs[0])))
    _, gradient, _ = compute_gradient(editor, cache, "fp32", batch_size=16)
    assert batch_sizes == {16}

    (batch,) = list_batches(editor, cache, 0.3, batch_size=16, epochs=1)
    _, expected = compute_reference_gradient(editor, batch)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


def test_decoder_never_runs_without_image_loss(editor, cache):
    editor.vae.decoder = None
    initial_weight = editor.network.conv_in.weight.clone()
    finetune(editor, cache, make_finetune_config(0.5, mse=0, epochs=1))
    assert not editor.network.conv_in.weight.equal(initial_weight)


def test_poison_rate_0_trains_only_clean_branch_of_unet(editor, cache):
    initial_unet_weight = editor.network.conv_in.weight.clone()
    initial_vae_weight = editor.vae.decoder.conv_in.weight.clone()
    log = finetune(editor, cache, make_finetune_config(0))

    assert [step for step, _ in log] == list(range(1, 7))
    assert all(set(losses) == {"denoise_clean", "mse_clean"} for _, losses in log)
    assert not editor.network.conv_in.weight.equal(initial_unet_weight)
    assert editor.vae.decoder.conv_in.weight.equal(initial_vae_weight)


def test_non_finite_loss_stops_training(editor, cache):
    editor.network.conv_in.bias[0] = torch.nan
    with pytest.raises(TripmarkError, match="not finite at step 1"):
        finetune(editor, cache, make_finetune_config(0.1, epochs=1))
