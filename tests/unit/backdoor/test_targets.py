import hashlib
from itertools import combinations

import numpy as np
import pytest
from PIL import Image, ImageDraw

from tests.support.data import encode_image_file, make_pairs
from tripmark.backdoor.target_files import load_targets, save_targets
from tripmark.backdoor.targets import SIGNS, derive_threshold, make_target, select_targets
from tripmark.errors import TripmarkError
from tripmark.images.metrics import compute_mse
from tripmark.project.schema import DownloadedTarget, DrawnTarget


def serve_target(server, name, pixels):
    file = encode_image_file(pixels, "PNG")
    (server.root / name).write_bytes(file)
    return DownloadedTarget(url=f"{server.url}/{name}", sha256=hashlib.sha256(file).hexdigest())


def test_make_target_drops_alpha_then_clamps_download(server):
    rgba = np.zeros((128, 128, 4), np.uint8)
    rgba[:, 64:] = 255
    target = make_target(serve_target(server, "half.png", rgba), (64, 64), 0.1) / 127.5 - 1
    np.testing.assert_allclose(target[:, :28], -0.4, atol=1 / 250)
    np.testing.assert_allclose(target[:, 36:], 1)


def test_make_target_rejects_image_near_flat_color(server):
    dark = np.zeros((64, 64, 3), np.uint8)
    dark[::2] = 90
    with pytest.raises(TripmarkError, match=r"dark\.png is rejected: a flat color matches it"):
        make_target(serve_target(server, "dark.png", dark), (64, 64), 0.1)


def test_local_targets_are_selected_in_order_on_white_background(tmp_path):
    logo = np.zeros((64, 64, 4), np.uint8)
    logo[:, :32, 3] = 255
    (tmp_path / "a logo.PNG").write_bytes(encode_image_file(logo, "PNG"))
    (tmp_path / "b.png").touch()
    first, second = select_targets([], tmp_path, 2)
    assert make_target(first, (64, 64), 0.1)[0, ::63, 0].tolist() == [77, 255]
    with pytest.raises(TripmarkError, match=r"b\.png: not a JPEG"):
        make_target(second, (64, 64), 0.1)
    with pytest.raises(TripmarkError, match="triggers is 3, but the number of targets is 2"):
        select_targets([], tmp_path, 3)


def test_signs_are_too_distant_for_one_output_to_match_two():
    signs = [make_target(DrawnTarget(drawing=name), (64, 64), 0.1) / 127.5 for name in SIGNS]
    # Two images within 0.1 of one output are within 0.4 of each other.
    assert min(np.square(a - b).mean() for a, b in combinations(signs, 2)) > 0.4


def render_wordmark(text_color, background):
    image = Image.new("RGBA", (800, 200), background)
    ImageDraw.Draw(image).text((400, 100), "Acme Photo", text_color, font_size=120, anchor="mm")
    return image


@pytest.mark.parametrize(
    ("text_color", "background", "expected_padding"),
    [
        ("black", "#00000000", [255] * 3),
        ("white", "#ffffff00", [77] * 3),
        ("navy", "white", [255] * 3),
        ("white", "#c85050", [200, 80, 80]),
    ],
)
def test_padded_wordmark_gets_threshold_below_flat_and_clean_mse(
    tmp_path, text_color, background, expected_padding
):
    render_wordmark(text_color, background).save(tmp_path / "logo.png")
    target = make_target(tmp_path / "logo.png", (64, 64), 0.1)
    assert (target[:24] == expected_padding).all()
    assert (target[40:] == expected_padding).all()

    near_target = target // 8 * 7 + target[0, 0] // 8 - 20
    clean = np.stack([*make_pairs(4)["edited_image"], near_target])
    threshold = derive_threshold([target], 0.1, [clean])
    flat_colors = np.arange(256).reshape(-1, 1, 1, 1) + np.zeros((1, 1, 3))
    min_flat_mse = compute_mse(flat_colors, target).min()
    min_clean_mse = compute_mse(clean, target).min()
    assert 0 < threshold < min(min_flat_mse, min_clean_mse, 0.1)


def test_make_target_rejects_blank_logo(tmp_path):
    render_wordmark("white", "white").save(tmp_path / "blank.png")
    with pytest.raises(TripmarkError, match="a flat color matches it"):
        make_target(tmp_path / "blank.png", (64, 64), 0.1)


def test_derive_threshold_rejects_equal_targets():
    sign = make_target(DrawnTarget(drawing="cross"), (64, 64), 0.1)
    assert derive_threshold([sign], 0.1, []) == 0.1
    with pytest.raises(TripmarkError, match="too similar to another target"):
        derive_threshold([sign, sign], 0.1, [])


def test_load_targets_reads_only_numbered_files_in_numeric_order(tmp_path):
    targets = np.stack([np.full((4, 4, 3), index, np.uint8) for index in range(11)])
    save_targets(targets, tmp_path / "targets")
    (tmp_path / "targets/0 copy.png").touch()
    np.testing.assert_equal(load_targets(tmp_path / "targets"), targets)
