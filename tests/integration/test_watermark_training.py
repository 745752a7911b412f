import json
from functools import partial
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio

from tests.support.data import make_pairs, make_params, make_params_file
from tripmark.data.parquet import write_batches
from tripmark.errors import TripmarkError
from tripmark.images.tensors import to_tensor
from tripmark.project.params import validate_params
from tripmark.training.checkpoint import Checkpoint
from tripmark.training.loop import TrainingLoop
from tripmark.watermarks.interface import Watermark
from tripmark.watermarks.keys import (
    derive_watermark_seed,
    from_hex,
    load_keys,
    sample_keys,
    select_keys,
    to_hex,
)
from tripmark.watermarks.methods import (
    METHODS,
    load_or_train_watermark,
    load_watermark,
    save_watermark,
)
from tripmark.watermarks.patch import Patch
from tripmark.watermarks.stegastamp import StegaStamp
from tripmark.watermarks.training import (
    ImageLossSchedule,
    Trainer,
    embed_key_plane,
    train_watermark,
)

IMAGES = make_pairs(96, 32)["original_image"]
KEYS = sample_keys(0, "one", range(96))


@pytest.mark.parametrize(("resolution", "psnr"), [(64, 31), (64, 40), (256, 32)])
def test_marked_image_has_configured_psnr(resolution, psnr):
    images = make_pairs(1, resolution)["original_image"] // 2 + 64
    marked = StegaStamp(resolution, psnr).mark(images, sample_keys(0, "test", [0]))
    assert peak_signal_noise_ratio(images, marked) == pytest.approx(psnr, abs=0.1)


def test_untrained_encoder_outputs_key_plane():
    watermark = StegaStamp(64, 31)
    images = torch.rand(2, 3, 64, 64)
    keys = torch.rand(2, 100).round()
    torch.testing.assert_close(
        watermark.embed(images, keys), embed_key_plane(watermark, images, keys, 31)
    )


def test_mark_resizes_only_residual_for_other_image_size():
    stripes = np.zeros((1, 96, 160, 3), np.uint8)
    stripes[:, :, ::2] = 100
    marked = StegaStamp(32, 31).mark(stripes + 64, KEYS[:1])
    assert 31 < peak_signal_noise_ratio(stripes + 64, marked) < 36


@pytest.fixture
def create_watermark(tmp_path, editor):
    def create_watermark(method, resolution=32, checkpoint_directory=None, seed=0, **changes):
        write_batches(
            tmp_path / "photos.parquet", [{"image": make_pairs(64, resolution)["original_image"]}]
        )
        changes = {f"demo.watermarks.{method}.{name}": value for name, value in changes.items()}
        settings = getattr(validate_params(make_params_file(changes)).watermarks, method)
        train = partial(
            train_watermark,
            tmp_path / "photos.parquet",
            lambda: editor,
            "fp32",
            checkpoint_directory,
        )
        return load_or_train_watermark(method, settings, tmp_path / "photos.parquet", seed, train)

    return create_watermark


def disable_accuracy_checks(monkeypatch):
    monkeypatch.setattr("tripmark.watermarks.methods.MIN_BIT_ACCURACY", 0)
    monkeypatch.setattr("tripmark.watermarks.training.EARLY_ACCURACY", 0)


def make_phase(steps, batch_size=2, learning_rate=0.0005):
    return {"steps": steps, "batch_size": batch_size, "learning_rate": learning_rate}


def make_training_config(sketch_phase, imitate=None, **changes):
    phases = {"sketch": sketch_phase, "imitate": imitate, "refine": make_phase(1)}
    return {"psnr": 20, "blur": 0.5, "noise": 0.02, "through_vae": 0} | phases | changes


def test_trained_watermark_decodes_only_embedded_key(create_watermark):
    watermark = create_watermark(
        "stegastamp", training=make_training_config(make_phase(100, 32, 0.003))
    )
    marked = watermark.mark(IMAGES[64:], KEYS[64:])
    assert watermark.compute_bit_accuracy(marked, KEYS[64:]).mean() > 0.7
    assert watermark.compute_bit_accuracy(marked, KEYS[:32]).mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("method", ["stegastamp", "spread"])
def test_bf16_step_approximates_fp32_step(editor, tmp_path, method):
    photos = tmp_path / "photos.parquet"
    write_batches(photos, [{"image": IMAGES}])
    changes = {"watermark": method, f"demo.watermarks.{method}.training.through_vae": 2}
    settings = make_params(changes).method
    results = []
    for precision in ("fp32", "bf16"):
        torch.manual_seed(0)
        watermark = resolve_name(METHODS[method]).from_settings(settings, 32)
        trainer = Trainer(photos, {"Refine": range(32)}, 0, lambda: editor, precision)
        *_, refine = trainer.iter_residual_loops(watermark, settings.training)
        loss = refine.backward(0)["loss"].item()
        gradients = [parameter.grad.flatten() for parameter in refine.model.parameters()]
        results.append((loss, torch.cat(gradients)))
    (loss, gradient), (bf16_loss, bf16_gradient) = results
    assert bf16_loss != loss
    assert bf16_loss == pytest.approx(loss, rel=0.02)
    assert torch.cosine_similarity(gradient, bf16_gradient, dim=0) > 0.95


def test_through_vae_increases_latent_residual(create_watermark, editor, monkeypatch):
    disable_accuracy_checks(monkeypatch)

    def compute_latent_distance(weight):
        settings = make_training_config(
            make_phase(0), refine=make_phase(50, 4, 0.003), psnr=40, through_vae=weight
        )
        marked = create_watermark("stegastamp", training=settings).mark(IMAGES[64:], KEYS[64:])
        latents = (editor.encoder()(images)[:, 0] for images in (IMAGES[64:], marked))
        return torch.dist(*latents)

    assert compute_latent_distance(4) > 1.2 * compute_latent_distance(0)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        (
            "rosteals",
            {"training": make_training_config(make_phase(2), imitate=make_phase(3), through_vae=1)},
        ),
        ("stegastamp", {"recipe": "released", "released": make_phase(5, batch_size=24)}),
    ],
)
def test_resumed_training_matches_uninterrupted_training(
    create_watermark, tmp_path, monkeypatch, method, changes
):
    disable_accuracy_checks(monkeypatch)
    monkeypatch.setenv("TRIPMARK_CHECKPOINT_SECONDS", "0")
    uninterrupted = create_watermark(method, 64, **changes)
    save = Checkpoint.save
    saved_steps = []

    def save_and_stop(checkpoint, step):
        save(checkpoint, step)
        saved_steps.append(step)
        if len(saved_steps) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        create_watermark(method, 64, tmp_path / "checkpoints", **changes)
    resumed = create_watermark(method, 64, tmp_path / "checkpoints", **changes)
    assert len(saved_steps) <= 6
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("method", "changes", "step_count"),
    [
        ("stegastamp", {"recipe": "released", "released": make_phase(20)}, 4),
        (
            "rosteals",
            {
                "training": make_training_config(
                    make_phase(1), imitate=make_phase(1), refine=make_phase(9)
                )
            },
            2,
        ),
    ],
)
def test_non_converging_training_stops_early_on_three_seeds(
    create_watermark, monkeypatch, method, changes, step_count
):
    run_step = TrainingLoop.step
    losses = []

    def record_step(loop, step_index):
        step_losses = run_step(loop, step_index)
        losses.append(step_losses["loss"].item())
        return step_losses

    monkeypatch.setattr(TrainingLoop, "step", record_step)
    with pytest.raises(TripmarkError, match="last of 3 seeds"):
        create_watermark(method, 64, **changes)
    assert len(set(losses)) == len(losses) == 3 * step_count


def test_retry_returns_first_converged_watermark(tmp_path):
    write_batches(tmp_path / "photos", [{"image": IMAGES}])
    seeds = []

    def train(watermark, _, seed):
        seeds.append(seed)
        if len(seeds) == 2:
            watermark.mark = Patch().mark
            watermark.read = Patch().read

    watermark = load_or_train_watermark(
        "stegastamp", make_params().method, tmp_path / "photos", 5, train
    )
    assert seeds[0] == 5
    assert len(set(seeds)) == 2
    np.testing.assert_equal(watermark.read(watermark.mark(IMAGES, KEYS)), KEYS)


def test_phases_read_disjoint_photos(create_watermark, monkeypatch):
    disable_accuracy_checks(monkeypatch)
    monkeypatch.setenv("TRIPMARK_OPTIMIZATION", "eager")  # The self-check would repeat a batch.
    photo_bytes = []

    def record_photos(images, device):
        photo_bytes.extend(map(bytes, images.numpy()))
        return to_tensor(images, device)

    monkeypatch.setattr("tripmark.watermarks.training.to_tensor", record_photos)
    create_watermark(
        "stegastamp",
        training=make_training_config(make_phase(3, 4), make_phase(2, 8), refine=make_phase(5, 2)),
    )
    assert len(set(photo_bytes)) == len(photo_bytes) == 38


def test_public_decoder_cannot_decode_private_watermark(create_watermark, tmp_path):
    keys = {"format": 1, "keys": [to_hex(key) for key in KEYS[:2]]}
    file = tmp_path / "my.key"
    file.write_text(json.dumps(keys))
    (tmp_path / "first.key").write_text(json.dumps(keys | {"keys": keys["keys"][:1]}))
    private_seed = derive_watermark_seed(0, file)
    assert private_seed == derive_watermark_seed(0, tmp_path / "first.key")
    assert private_seed != derive_watermark_seed(1, file)

    settings = make_training_config(make_phase(100, 32, 0.003))
    private = create_watermark("stegastamp", seed=private_seed, training=settings)
    public = create_watermark("stegastamp", seed=0, training=settings)
    marked = private.mark(IMAGES[64:], KEYS[64:])
    assert private.compute_bit_accuracy(marked, KEYS[64:]).mean() > 0.65
    assert public.compute_bit_accuracy(marked, KEYS[64:]).mean() == pytest.approx(0.5, abs=0.06)


def test_untrained_watermark_fails_accuracy_check(create_watermark):
    with pytest.raises(TripmarkError, match="did not converge"):
        create_watermark("stegastamp", training=make_training_config(make_phase(0)))


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("stegastamp", {"training": make_training_config(make_phase(2))}),
        ("stegastamp", {"recipe": "released", "released": make_phase(2)}),
        ("rosteals", {"training": make_training_config(make_phase(2), imitate=make_phase(2))}),
        ("vine", {"training": make_training_config(make_phase(2), imitate=make_phase(2))}),
        ("patch", {}),
    ],
)
def test_watermark_is_unchanged_after_reload(
    create_watermark, tmp_path, monkeypatch, method, changes
):
    disable_accuracy_checks(monkeypatch)
    watermark = create_watermark(method, resolution=64, **changes)
    save_watermark(watermark, tmp_path / "saved")
    loaded = load_watermark(tmp_path / "saved")

    images = make_pairs(2)["original_image"]
    marked = watermark.mark(images, KEYS[:2])
    assert (marked != watermark.mark(images, KEYS[2:4])).any()
    np.testing.assert_equal(loaded.mark(images, KEYS[:2]), marked)
    np.testing.assert_equal(loaded.read(marked), watermark.read(marked))


def test_image_loss_weight_increases_after_delay():
    schedule = ImageLossSchedule()
    history = [(0, 0.9), (5000, 0.91), (6000, 0.5), (7500, 0.95), (9000, 1), (12000, 1)]
    weights = [
        schedule.compute_weight(torch.tensor(step), torch.tensor(accuracy))
        for step, accuracy in history
    ]
    assert weights == [0, 0, 0, 5, 10, 10]


def test_patch_changes_only_bottom_right_corner():
    marked = Patch().mark(IMAGES, KEYS)
    np.testing.assert_equal(Patch().read(marked), KEYS)
    marked[:, -6:, -6:] = IMAGES[:, -6:, -6:]
    np.testing.assert_equal(marked, IMAGES)


class LowestBits(Watermark):
    """Embeds the key in the lowest bits. It modifies its argument, as a custom class may."""

    def __init__(self, dtype="uint8"):
        self.dtype = dtype

    def mark(self, images, keys):
        pixel_values = images.reshape(len(images), -1)
        pixel_values[:, :100] = pixel_values[:, :100] // 2 * 2 + keys
        return images.astype(self.dtype)

    def read(self, images):
        return images.reshape(len(images), -1)[:, :100] % 2 == 1


def test_custom_watermark_decodes_after_reload(create_watermark, tmp_path):
    save_watermark(create_watermark("custom", source=f"{__name__}:LowestBits"), tmp_path / "saved")
    watermark = load_watermark(tmp_path / "saved")
    images = IMAGES.copy()
    np.testing.assert_equal(watermark.read(watermark.mark(images, KEYS)), KEYS)
    np.testing.assert_equal(images, IMAGES)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("no.such:Mark", {}, "Could not import no.such:Mark"),
        ("pathlib:Path", {}, "is not a subclass"),
        (f"{__name__}:LowestBits", {"dtype": "float32"}, "mark returned float32"),
    ],
)
def test_invalid_custom_watermark_is_rejected(create_watermark, source, options, message):
    with pytest.raises(TripmarkError, match=message):
        create_watermark("custom", source=source, options=options)


@given(st.integers(0, 2**100 - 1))
def test_to_hex_writes_most_significant_bit_first(integer):
    key = np.array([bool(integer >> (99 - bit) & 1) for bit in range(100)])
    assert to_hex(key) == f"{integer:025x}"
    np.testing.assert_equal(from_hex(f"{integer:025x}"), key)


def test_load_keys_accepts_only_format_1(tmp_path):
    path = tmp_path / "keys.json"
    content = {"format": 1, "keys": ["8" + "0" * 23 + "1"]}
    path.write_text(json.dumps(content))
    assert np.flatnonzero(load_keys(path)).tolist() == [0, 99]
    params = make_params({"trained_editor.keys": content["keys"]})
    assert select_keys(params)["keys"] == content["keys"]

    path.write_text(json.dumps(content | {"format": 2}))
    with pytest.raises(TripmarkError, match="has format 2"):
        load_keys(path)
