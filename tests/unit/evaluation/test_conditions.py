import inspect

import numpy as np
import pytest
from diffusers import StableDiffusionInstructPix2PixPipeline
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio
from torchvision.transforms.functional import rotate

from tests.support.data import make_pairs, make_params
from tripmark.data.parquet import write_batches
from tripmark.editors.instruct_pix2pix import InstructPix2Pix
from tripmark.evaluation import conditions, stress_conditions
from tripmark.evaluation.rates import compute_target_mse
from tripmark.evaluation.white_noise import add_white_noise
from tripmark.images.distortions import create_waves_distortions
from tripmark.watermarks.keys import sample_keys
from tripmark.watermarks.patch import Patch

PAIRS = make_pairs(4)
ORIGINALS = PAIRS["original_image"]
KEYS = sample_keys(0, "key", range(2))
TRIGGERS = [0, 1, 0, 1]
MARKED = Patch().mark(ORIGINALS, KEYS[TRIGGERS])


class Inverted(Patch):
    def mark(self, images, keys):
        return super().mark(images, ~keys)


@pytest.fixture
def input_paths(tmp_path):
    columns = {"trigger": TRIGGERS, "marked_image": MARKED, "other_key_image": ORIGINALS // 2}
    write_batches(tmp_path / "test.parquet", [PAIRS | columns])
    return [tmp_path / "test.parquet"]


def test_distorted_requests_record_strength_of_each_image(input_paths):
    distortions = create_waves_distortions(make_params().distortions)
    requests = {
        (request["distortion"][0], request["input"][0]): request
        for request in conditions.iter_distorted_requests(distortions, input_paths, 3, seed=0)
    }
    assert list(requests) == [
        (name, input_type) for name in distortions for input_type in ("clean", "marked")
    ]
    angles = set()
    for input_type, images in (("clean", ORIGINALS[:3]), ("marked", MARKED[:3])):
        request = requests["rotation", input_type]
        assert request["id"] == [0, 1, 2]
        assert request["edit_prompt"] == PAIRS["edit_prompt"][:3]
        for image, actual, angle in zip(images, request["image"], request["strength"], strict=True):
            np.testing.assert_equal(actual, np.asarray(rotate(Image.fromarray(image), angle)))
            angles.add(angle)
    assert len(angles) == 6


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_requests_use_instruction_of_other_row(tmp_path, seed):
    path = tmp_path / "test.parquet"
    write_batches(path, [PAIRS | {"trigger": TRIGGERS, "edit_prompt": list("abcd")}])
    (request,) = conditions.iter_shuffled_requests([path], seed)
    np.testing.assert_equal(request["image"], ORIGINALS)
    assert sorted(request["edit_prompt"]) == list("abcd")
    assert all(new != old for new, old in zip(request["edit_prompt"], "abcd", strict=True))


def test_stock_sampler_matches_diffusers_defaults():
    parameters = inspect.signature(StableDiffusionInstructPix2PixPipeline.__call__).parameters
    assert dict(InstructPix2Pix.stock_sampler) == {
        "steps": parameters["num_inference_steps"].default,
        "text_guidance": parameters["guidance_scale"].default,
        "image_guidance": parameters["image_guidance_scale"].default,
    }


def test_negative_controls_have_distance_that_names_state(input_paths):
    requests = stress_conditions.iter_negative_control_requests(
        input_paths,
        row_count=3,
        seed=0,
        keys=KEYS,
        watermark=Patch(),
        other_watermarks=[Inverted()],
        distortions=list(create_waves_distortions(make_params().distortions).values()),
    )
    images = {request["condition"][0]: request["image"] for request in requests}
    trigger_keys = KEYS[TRIGGERS[:3]]
    for bit_count in (1, 5, 10, 25):
        flipped_bits = Patch().read(images[f"key_off_by_{bit_count}"]) != trigger_keys
        assert flipped_bits.sum(axis=1).tolist() == [bit_count] * 3
    assert (Patch().read(images["key_in_inverted"]) != trigger_keys).all()
    assert peak_signal_noise_ratio(ORIGINALS[0], images["white_noise"][0]) == pytest.approx(
        peak_signal_noise_ratio(ORIGINALS[0], MARKED[0]), abs=0.02
    )


def test_double_resolution_outputs_are_scored_at_target_size(input_paths):
    requests = list(stress_conditions.iter_double_resolution_requests(input_paths, 2))
    for request in requests:
        assert request["image"].shape == (2, 128, 128, 3)
        request["output"] = request.pop("image")
    errors = compute_target_mse(requests, ORIGINALS[[0, 3]])
    assert (errors["mse"] < 0.002).tolist() == [True, False, False, False]


@given(st.floats(25, 45))
def test_white_noise_has_requested_psnr_despite_clipping(psnr):
    image = np.where(ORIGINALS[0] > 100, 255, 0).astype(np.uint8)
    noisy = add_white_noise(image, 4 * 10 ** (-psnr / 10), np.random.default_rng(0))
    assert peak_signal_noise_ratio(image, noisy) == pytest.approx(psnr, abs=0.02)
