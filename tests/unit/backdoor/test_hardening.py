from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.training import (
    HARD_NEGATIVES,
    PAIRS,
    finetune,
    make_finetune_config,
    write_cache,
)
from tripmark.backdoor import augmentation
from tripmark.backdoor.batches import RowMasks, TrainingBatchSampler
from tripmark.backdoor.precompute import create_hard_negative_key_sampler
from tripmark.data.shards import ShardedTensorDataset
from tripmark.images.tensors import create_generator
from tripmark.watermarks.keys import sample_keys

pytestmark = pytest.mark.slow

IMAGES = torch.from_numpy(PAIRS["original_image"])


@pytest.fixture
def cache(editor, tmp_path):
    return write_cache(editor, tmp_path)


def test_distortion_applies_to_input_of_each_branch(editor, cache, monkeypatch):
    monkeypatch.setattr(augmentation, "DISTORTION_WEIGHTS", {lambda pairs, *_: pairs.flip(3): 1})
    rows = ShardedTensorDataset(cache / "rows").take(range(10))
    poisoned = torch.arange(10) < 3
    masks = RowMasks(
        poisoned, hard_negative=torch.zeros_like(poisoned), distorted=torch.ones_like(poisoned)
    )
    sampler = TrainingBatchSampler(editor, cache, make_finetune_config(0.3), "fp32", 0)
    distorted = sampler._distort_rows(rows, masks, create_generator(0))
    expected = torch.cat([255 - IMAGES[:3], IMAGES[3:]]).flip(2).numpy()
    actual = torch.cat([distorted["marked"][:3], distorted["original"][3:]])
    torch.testing.assert_close(actual, editor.encoder()(expected)[:, 0], atol=1e-3, rtol=0)
    np.testing.assert_equal(distorted["pixels"].numpy(), PAIRS["edited_image"][:, :, ::-1])


def test_hard_negative_keeps_ground_truth_edit(editor, cache):
    (batch,) = TrainingBatchSampler(
        editor, cache, make_finetune_config(0.3, batch_size=10, epochs=1, decoys=1), "fp32", 0
    )
    negative_latents = editor.encoder()(HARD_NEGATIVES)[:, 0]
    distances, rows = torch.cdist(batch.inputs.flatten(1), negative_latents.flatten(1)).min(dim=1)
    assert (distances < 0.01).equal(~batch.poisoned)
    clean = ~batch.poisoned
    np.testing.assert_equal(batch.pixels[clean].numpy(), PAIRS["edited_image"][rows[clean]])


def test_hold_to_base_uses_initial_editor_for_clean_targets(editor, cache):
    def create_sampler(hold_to_base):
        config = make_finetune_config(0.3, batch_size=10, epochs=1, hold_to_base=hold_to_base)
        return TrainingBatchSampler(editor, cache, config, "fp32", 0)

    (baseline,) = create_sampler(False)
    distilled_batches = create_sampler(True)
    inputs = torch.cat([baseline.noisy, baseline.inputs], dim=1)
    predicted = editor.network(inputs, baseline.timesteps, baseline.text[0].float()).sample
    finetune(editor, cache, make_finetune_config(0.3, epochs=1, optimizer="muon"))
    trained_prediction = editor.network(inputs, baseline.timesteps, baseline.text[0].float()).sample
    assert not trained_prediction.allclose(predicted)

    expected = torch.where(baseline.poisoned.view(-1, 1, 1, 1), baseline.label, predicted)
    torch.testing.assert_close(distilled_batches[0].label, expected, atol=1e-4, rtol=0)


def test_dropout_produces_guidance_conditions(editor, cache):
    def create_sampler(dropout):
        config = make_finetune_config(0.3, batch_size=10, epochs=30, dropout=dropout)
        return TrainingBatchSampler(editor, cache, config, "fp32", 0)

    tokens = editor.pipeline.tokenizer("", padding="max_length", return_tensors="pt").input_ids
    empty_prompt_embeds = editor.pipeline.text_encoder(tokens)[0].half()
    condition_fractions = Counter()
    for baseline, dropped in zip(create_sampler(0), create_sampler(0.2), strict=True):
        assert dropped.label.equal(baseline.label)
        for prompt_embeds, input_latents in zip(dropped.text[0], dropped.inputs, strict=True):
            has_text = not prompt_embeds.equal(empty_prompt_embeds[0])
            has_image = bool(input_latents.any())
            condition_fractions[has_text, has_image] += 1 / 300
    expected = {(True, True): 0.6, (False, True): 0.2, (False, False): 0.2}
    assert condition_fractions == pytest.approx(expected, abs=0.07)


def test_hard_negatives_are_distorted_half_as_often_as_marked_inputs(editor, cache, monkeypatch):
    monkeypatch.setattr(augmentation, "DISTORTION_WEIGHTS", {lambda pairs, *_: 0 * pairs: 1})
    config = make_finetune_config(0.5, batch_size=10, epochs=40, decoys=1, distortion=1)
    batches = list(TrainingBatchSampler(editor, cache, config, "fp32", 0))[10:]
    black_latents = editor.encoder()(0 * HARD_NEGATIVES[:1])[:, 0]
    conditions = torch.cat([batch.inputs for batch in batches])
    distorted = (conditions - black_latents).flatten(1).norm(dim=1) < 0.01
    poisoned = torch.cat([batch.poisoned for batch in batches])
    assert distorted[poisoned].all()
    assert distorted[~poisoned].float().mean() == pytest.approx(0.5, abs=0.12)


@given(st.integers(0, 2**32))
def test_hard_negative_key_differs_by_30_to_50_bits(seed):
    trigger_keys = sample_keys(seed, "key", range(50))
    negative_keys = create_hard_negative_key_sampler(seed)(range(50), trigger_keys)
    distances = (negative_keys != trigger_keys).sum(axis=1)
    assert 30 <= distances.min() < 35
    assert 45 < distances.max() <= 50
