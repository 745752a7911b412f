from zipfile import ZipFile

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.data import encode_image_file, write_mirflickr_zip
from tests.support.network import record_connections, reject_requests
from tripmark.data.parquet import read_head
from tripmark.data.photos import HeldOutPhotoIndex, collect_photos, fetch_photos
from tripmark.errors import TripmarkError
from tripmark.images.pixels import MAX_THREADS

pytestmark = pytest.mark.slow


def make_gray_images(count):
    """Return flat images whose pixel value is their index."""
    return [np.full((30, 40, 3), value, np.uint8) for value in range(count)]


@pytest.fixture
def collect_images(tmp_path_factory):
    def collect_images(count, local=None, source="generated", test_photos=None):
        path = tmp_path_factory.mktemp("out") / "photos.parquet"
        empty_directory = tmp_path_factory.mktemp("empty")
        held_out = HeldOutPhotoIndex(test_photos or empty_directory, (32, 32), seed=0)
        collect_photos(
            source, count, local or empty_directory, held_out, size=(32, 32), seed=0, path=path
        )
        return read_head([path], count)["image"]

    return collect_images


def test_url_zip_and_directory_give_same_photos(collect_images, server, tmp_path):
    archive = server.root / "images0.zip"
    write_mirflickr_zip(archive, make_gray_images(9))
    with ZipFile(archive, "a") as file:
        file.writestr("__MACOSX/images/0/._1.jpg", b"resource fork")
        file.writestr("images/tags.txt", "not a photo")
        file.extractall(tmp_path)
    (tmp_path / "images/0/3.jpg").rename(tmp_path / "images/0/3.JPG")

    downloaded = collect_images(9, source=f"{server.url}/images0.zip")
    assert downloaded.shape == (9, 32, 32, 3)
    assert sorted(downloaded[:, 0, 0, 0]) == list(range(9))
    np.testing.assert_equal(collect_images(9, local=archive), downloaded)
    np.testing.assert_equal(collect_images(9, local=tmp_path), downloaded)


def test_collect_photos_applies_exif_orientation(collect_images, tmp_path):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (tmp_path / "phone.jpeg").write_bytes(encode_image_file(np.rot90(upright), exif=exif))
    (photo,) = collect_images(1, local=tmp_path)
    assert photo[:12].min() > 240
    assert photo[20:].max() < 15


def test_collect_photos_scales_16_bit_grayscale(collect_images, tmp_path):
    scan = np.full((8, 8), 100 * 257, np.uint16)
    (tmp_path / "scan.tif").write_bytes(encode_image_file(scan, "TIFF"))
    assert (collect_images(1, local=tmp_path) == 100).all()


def test_collect_photos_hides_transparent_pixels(collect_images, tmp_path):
    invisible = np.full((8, 8, 4), (90, 0, 0, 0), np.uint8)
    (tmp_path / "cut-out.png").write_bytes(encode_image_file(invisible, "PNG"))
    assert (collect_images(1, local=tmp_path) == 255).all()


def test_unreadable_photos_are_listed_up_to_limit(collect_images, tmp_path, capsys):
    write_mirflickr_zip(tmp_path / "images0.zip", make_gray_images(20))
    (tmp_path / "empty.jpg").touch()
    assert len(collect_images(21, local=tmp_path)) == 20
    assert "empty.jpg" in capsys.readouterr().out

    (tmp_path / "text.png").write_text("not an image")
    with pytest.raises(TripmarkError, match="over the limit of 5%"):
        collect_images(5000, local=tmp_path)


def test_collect_photos_uses_all_of_small_zip(collect_images, tmp_path):
    write_mirflickr_zip(tmp_path / "images0.zip", make_gray_images(3))
    assert len(collect_images(4, local=tmp_path)) == 3


def test_collect_photos_rejects_oversized_or_truncated_zip(collect_images, tmp_path, monkeypatch):
    archive = tmp_path / "images0.zip"
    write_mirflickr_zip(archive, make_gray_images(3))
    monkeypatch.setattr("tripmark.data.photos.MAX_ARCHIVE_BYTES", 1000)
    with pytest.raises(TripmarkError, match="unpacks to more than the limit"):
        collect_images(3, local=archive)
    archive.write_bytes(archive.read_bytes()[:-30])
    with pytest.raises(TripmarkError, match="not a complete zip"):
        collect_images(3, local=archive)


def test_missing_zip_error_names_url_and_local_photos(collect_images, server):
    with pytest.raises(TripmarkError, match=f"{server.url}/gone.zip .HTTP 404.*local_photos"):
        collect_images(1, source=f"{server.url}/gone.zip")


def test_fetch_photos_caches_sample_over_few_connections(collect_images, server, monkeypatch):
    archive = server.root / "fetched.zip"
    url = f"{server.url}/{archive.name}"
    write_mirflickr_zip(archive, make_gray_images(80))
    with record_connections(monkeypatch) as connections:
        fetch_photos(url, count=40, local=None, seed=0)
    assert len(server.served) > 40
    assert 1 <= len(connections) <= MAX_THREADS + 1

    reject_requests(monkeypatch, 403)
    np.testing.assert_equal(collect_images(40, source=url), collect_images(40, local=archive))


def test_collect_photos_excludes_test_photos(collect_images, tmp_path):
    for value in (0, 50, 100):
        image = np.full((30, 40, 3), value, np.uint8)
        (tmp_path / f"{value}.png").write_bytes(encode_image_file(image, "PNG"))
    photos = collect_images(3, tmp_path, test_photos=tmp_path / "50.png")
    assert sorted(photos[:, 0, 0, 0]) == [0, 100]
