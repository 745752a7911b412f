import shutil

import numpy as np
import pytest
import torch
from scipy import stats

from tests.support.data import MINIATURE, make_pairs
from tripmark.data.parquet import write_batches
from tripmark.errors import TripmarkError
from tripmark.evaluation.custom_metrics import apply_custom_metric
from tripmark.evaluation.utility import (
    compute_clip_scores,
    compute_utility_scores,
    compute_utility_table,
    fetch_clip,
    load_clip,
)
from tripmark.project.schema import ClipSettings

PAIRS = make_pairs(16)
OUTPUTS = {
    "clean": PAIRS["edited_image"],
    "base": PAIRS["original_image"][::-1],
    "shuffled": PAIRS["edited_image"][::-1],
}


@pytest.fixture(scope="module")
def clip():
    return load_clip(ClipSettings(name=f"local-dir:{MINIATURE}/clip", pretrained=None))


def score_outputs(clip, directory, pairs, custom_metrics=None):
    write_batches(directory / "pairs.parquet", [pairs])
    output_paths = {name: directory / f"{name}.parquet" for name in OUTPUTS}
    for name, path in output_paths.items():
        write_batches(path, [{"output": OUTPUTS[name]}])
    table = compute_utility_table(*clip, directory / "pairs.parquet", output_paths, custom_metrics)
    return compute_utility_scores(table)


def test_clip_scores_match_manual_calculation():
    x, y, z = torch.eye(3)[:, None]
    scores = compute_clip_scores(image=x, output=0.6 * x + 0.8 * y, caption=z, output_caption=y)
    assert {name: score.item() for name, score in scores.items()} == pytest.approx(
        {"clip_dir": 0.8 / (0.8 * 2) ** 0.5, "clip_img": 0.6, "clip_out": 0.8}
    )


def test_clip_direction_prefers_true_edit(clip, tmp_path):
    values = score_outputs(clip, tmp_path, PAIRS)["value"]
    assert values["clip_dir"] > values["base.clip_dir"] + 0.4


def test_scores_are_absent_without_captions(clip, tmp_path):
    scores = score_outputs(clip, tmp_path, PAIRS | {"edited_prompt": [""] * 16})
    scores = scores.loc[["clip_dir", "clip_img", "clip_out", "edit_psnr"]]
    assert list(scores["value"].dropna().index) == ["clip_img", "edit_psnr"]
    assert scores.loc["clip_dir", "absent_reason"] == "The pairs lack captions."


def test_custom_metric_gets_paired_interval(clip, tmp_path):
    def compute_brightness(outputs, pairs):
        return outputs.mean(axis=(1, 2, 3))

    scores = score_outputs(clip, tmp_path, PAIRS, {"brightness": compute_brightness})
    clean_values = compute_brightness(OUTPUTS["clean"], PAIRS)
    expected = stats.ttest_rel(clean_values, compute_brightness(OUTPUTS["base"], PAIRS))
    assert scores.loc["brightness", "value"] == pytest.approx(OUTPUTS["clean"].mean())
    assert tuple(scores.loc["change.brightness", ["low", "high"]]) == pytest.approx(
        tuple(expected.confidence_interval())
    )


def test_custom_metric_cannot_modify_its_arguments():
    def clear_arguments(outputs, pairs):
        outputs[:] = 0
        pairs["original_image"][:] = 0
        return [1]

    images = np.ones((1, 2, 2, 3), np.uint8)
    apply_custom_metric("mine", clear_arguments, images, {"original_image": images})
    assert images.all()


@pytest.mark.parametrize("result", [None, 1.0, [1.0], ["a", "b"], [[1, 2], [3, 4]], [1, np.inf]])
def test_custom_metric_with_invalid_result_is_rejected(result):
    with pytest.raises(TripmarkError, match=r"custom\.metrics\.mine should return one number"):
        apply_custom_metric("mine", lambda *_: result, OUTPUTS["clean"][:2], {})


def test_clip_directory_without_weights_is_rejected(tmp_path):
    shutil.copy(MINIATURE / "clip/open_clip_config.json", tmp_path)
    with pytest.raises(TripmarkError, match="Could not open the CLIP model"):
        load_clip(ClipSettings(name=f"local-dir:{tmp_path}", pretrained=None))


def test_fetched_clip_loads_offline(clip, server, monkeypatch):
    shutil.copytree(MINIATURE / "clip", server.root / "someone/fetched-clip")
    settings = ClipSettings(name="hf-hub:someone/fetched-clip", pretrained=None)
    fetch_clip(settings)
    shutil.rmtree(server.root / "someone/fetched-clip")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    model, _ = load_clip(settings)
    torch.testing.assert_close(model.state_dict(), clip[0].state_dict())
