"""Marked images stay detectable after any run, and no pushed output discloses a private key."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from dvc.repo import Repo
from dvc.utils.hydra import apply_overrides
from PIL import Image
from safetensors.numpy import load_file

from tests.support.commands import PHOTO, run_command, save_photo
from tests.support.data import ROOT
from tests.support.watermark_runs import (
    create_stage_inputs,
    mock_watermark_training,
    run_watermark_stages,
    update_params,
)
from tripmark import api
from tripmark.project.atomic_write import write_versioned_json
from tripmark.project.params import load_project_params
from tripmark.watermarks import encryption, preflight
from tripmark.watermarks.archive import list_archived_bundles
from tripmark.watermarks.keys import load_keys, sample_keys, to_hex
from tripmark.watermarks.methods import load_watermark

pytestmark = pytest.mark.filterwarnings("ignore:The key is public", "ignore:Th.* (square|grey)")

# {expression} is the path of the data file, which is read on every call.
CUSTOM_MODULE = """
from pathlib import Path
import numpy as np
from tests.support.commands import Tints

class Permuted(Tints):
    def __init__(self, file):
        self.file = file

    def load_order(self):
        from custom.helper import load
        return load({expression})

    def mark(self, images, keys):
        return super().mark(images, keys[:, self.load_order()])

    def read(self, images):
        return super().read(images)[:, self.load_order().argsort()]
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    mock_watermark_training(monkeypatch)
    create_stage_inputs()
    save_photo("in/a.png")


def run_with_private_key(name="my.key", count=1):
    api.keygen(name, count)
    run_watermark_stages({"key_file": name, "triggers": count, "shared_target": True})


def mark_photo(out="marked", trigger=0):
    """Mark without confirmation, because the editor of these tests has no trigger."""
    (result,) = api.mark("in", out, trigger=trigger, confirm=False)
    assert result.error is None


def check_marked_photo(models=None):
    (verdict,) = api.check("marked", models, mark_only=True)
    return verdict


def list_output_bytes():
    files = sorted(Path("models/watermark").iterdir())
    return [file.read_bytes() for file in (*files, Path("models/keys.json"))]


@pytest.mark.parametrize("is_private", [False, True])
@pytest.mark.parametrize(
    "overrides", [{"seed": 1}, {"watermark": "spread"}, {"watermark": "patch"}]
)
def test_check_detects_replaced_watermark(is_private, overrides):
    if is_private:
        run_with_private_key()
    else:
        run_watermark_stages()
    mark_photo()
    assert check_marked_photo().marked
    Path("my.key").unlink(missing_ok=True)
    run_watermark_stages(overrides | {"key_file": "data/local/key"})

    assert check_marked_photo().matching_bits == 100
    stdout = run_command("check", "marked", "in", "--mark-only").stdout
    assert stdout.count("kept watermark published-watermarks/stegastamp-") == 1
    assert stdout.count("The current editor was not trained on") == 1
    assert "in/a.png: not marked" in stdout


def test_check_detects_kept_watermark_without_models():
    run_watermark_stages()
    api.mark(Image.fromarray(PHOTO), confirm=False).save("marked", "PNG")
    shutil.rmtree("models")
    assert check_marked_photo().marked


def test_kept_watermark_is_unique_private_and_ignored_by_git():
    run_with_private_key()
    subprocess.run(["git", "init", "--quiet"], check=True)
    mark_photo()
    mark_photo("again")
    (bundle,) = list_archived_bundles(Path())
    for path in (bundle.parent, bundle, *bundle.rglob("*")):
        assert path.stat().st_mode & 0o077 == 0
    assert "published" not in subprocess.check_output(["git", "status", "-s"], text=True)
    verdict = check_marked_photo()
    assert (verdict.published_watermark, verdict.trained) == (None, True)


def test_mark_rejects_watermark_replaced_after_loading():
    run_with_private_key()
    models = api.Models()
    api.check("in", models, mark_only=True)
    run_watermark_stages({"seed": 1})
    with pytest.raises(api.TripmarkError, match="changed since it was loaded"):
        api.mark("in", "marked", models)


def test_mark_rejects_weights_replaced_after_loading():
    run_watermark_stages({"seed": 1})
    other_weights = Path("models/watermark/model.safetensors").read_bytes()
    run_watermark_stages({"seed": 0})
    models = api.Models()
    api.check("in", models, mark_only=True)
    assert models.is_trained_on(0)
    # `dvc checkout` does not touch config.json, which is equal for both seeds.
    Path("models/watermark/model.safetensors").write_bytes(other_weights)
    with pytest.raises(api.TripmarkError, match="watermark has changed since it was loaded"):
        api.mark("in", "marked", models, confirm=False)


def test_mark_rejects_keys_replaced_after_loading():
    run_watermark_stages()
    models = api.Models()
    api.check("in", models, mark_only=True)
    hex_keys = [to_hex(key) for key in sample_keys(0, "key", range(2))]
    write_versioned_json(Path("models/keys.json"), {"keys": hex_keys})  # As `triggers=2` does.
    with pytest.raises(api.TripmarkError, match=r"keys\.json has changed since it was loaded"):
        api.mark("in", "marked", models, confirm=False)


@pytest.mark.parametrize("old_key", [None, "old.key"])
@pytest.mark.parametrize("new_key", [None, "new.key"])
def test_reuse_advice_trains_editor_on_published_watermark(old_key, new_key):
    update_params({"watermark": "stegastamp", "key_file": "data/local/key", "triggers": 1})
    update_params({"demo.watermarks.stegastamp.source": "train"})
    if old_key:
        run_with_private_key(old_key)
    else:
        run_watermark_stages()
    assert preflight.format_reuse_advice(load_project_params()) is None
    mark_photo()
    if new_key:
        api.keygen(new_key)
    update_params({"seed": 1, "watermark": "spread", "key_file": new_key or "data/local/key"})

    advice = preflight.format_reuse_advice(load_project_params())
    apply_overrides("params.yaml", shlex.split(advice.partition("dvc exp run")[2])[1::2])
    assert preflight.check_source_watermark(load_project_params())
    run_watermark_stages()
    verdict = check_marked_photo()
    assert verdict.matching_bits == 100
    assert verdict.published_watermark is None
    assert verdict.trained
    assert api.Models().key_is_public == (old_key is None)


@pytest.mark.parametrize(
    ("method", "suffix"),
    [("stegastamp", ""), ("spread", "/private"), ("patch", "/private/watermark")],
)
def test_source_reuses_exported_watermark_and_public_key(method, suffix):
    run_watermark_stages({"watermark": method})
    expected = list_output_bytes()
    api.export("../release")
    run_watermark_stages({"seed": 1, f"demo.watermarks.{method}.source": f"../release{suffix}"})
    assert list_output_bytes() == expected


def test_source_reuses_public_key_of_export_without_public_flag():
    run_watermark_stages()
    expected = list_output_bytes()
    api.export("../release")
    shutil.copy("models/keys.json", "../release/private")
    run_watermark_stages({"seed": 1, "demo.watermarks.stegastamp.source": "../release"})
    assert list_output_bytes() == expected


def test_source_rejects_other_key():
    run_with_private_key()
    api.export("../release")
    api.keygen("new.key")
    update_params({"demo.watermarks.stegastamp.source": "../release"})
    for key_file in ("new.key", "data/local/key"):
        with pytest.raises(api.TripmarkError, match=r"Set key_file to \.\./release/private/keys"):
            run_watermark_stages({"key_file": key_file})


@pytest.mark.parametrize(
    ("method", "source", "message"),
    [
        ("spread", "../release", "holds a stegastamp watermark"),
        ("spread", "missing", "expected train"),
        ("custom", "missing", "expected module:Class"),
        ("vine", "published-watermarks/missing", "does not exist"),
        ("stegastamp", "models/watermark", "is an output"),
    ],
)
def test_preflight_rejects_invalid_source(method, source, message):
    run_watermark_stages()
    api.export("../release")
    update_params({"watermark": method, f"demo.watermarks.{method}.source": source})
    with pytest.raises(api.TripmarkError, match=message):
        preflight.check_source_watermark(load_project_params())


def test_legacy_watermark_is_kept_while_private_key_is_missing():
    run_with_private_key()
    mark_photo()
    (bundle,) = list_archived_bundles(Path())
    assert preflight.keep_legacy_watermark(Path()) is None
    # Earlier versions stored plaintext weights without metadata.json, and kept nothing.
    shutil.rmtree("models/watermark")
    shutil.move(bundle / "watermark", "models/watermark")
    Path("models/watermark/metadata.json").unlink()
    shutil.rmtree(bundle.parent)
    Path("my.key").rename("moved.key")

    assert preflight.keep_legacy_watermark(Path()) == bundle
    run_watermark_stages({"key_file": "data/local/key"})
    result = run_command("check", "marked", "--mark-only")
    assert re.search("is not searched: .* private key", result.stderr)
    assert check_marked_photo(api.Models(key="moved.key")).marked


@pytest.mark.parametrize(
    ("data_file", "expression"),
    [
        ("custom/order.npy", "'custom/order.npy'"),
        ("custom/order.npy", "Path(__file__).with_name('order.npy')"),
        ("data/order.npy", "self.file"),
        ("../order.npy", "self.file"),
    ],
)
def test_custom_watermark_copy_reads_own_code_and_data(data_file, expression):
    Path("custom").mkdir()
    Path("custom/helper.py").write_text("from numpy import load")
    Path("custom/permuted.py").write_text(CUSTOM_MODULE.format(expression=expression))
    np.save(data_file, np.random.default_rng(0).permutation(100))
    settings = {"source": "custom.permuted:Permuted", "options": {"file": data_file}}
    run_watermark_stages({"watermark": "custom", "demo.watermarks.custom": settings})
    mark_photo()
    api.export("../release")

    np.save(data_file, np.random.default_rng(1).permutation(100))
    assert check_marked_photo(api.Models(export="../release")).matching_bits == 100
    assert check_marked_photo().published_watermark is not None
    shutil.rmtree("custom")
    run_watermark_stages({"demo.watermarks.custom.source": "../release"})
    verdict = check_marked_photo()
    assert (verdict.matching_bits, verdict.trained) == (100, True)


def test_private_watermark_needs_key_to_load():
    run_with_private_key()
    secret_weights = load_watermark(Path("models/watermark")).code.detach().numpy()
    assert not any(secret_weights[0, :2].tobytes() in content for content in list_output_bytes())
    api.keygen("other.key")
    for key_file in ("other.key", "data/local/key"):
        update_params({"key_file": key_file})
        with pytest.raises(api.TripmarkError, match="encrypted with the private key"):
            load_watermark(Path("models/watermark"))


def test_public_watermark_is_plain_safetensors():
    run_watermark_stages()
    assert load_file("models/watermark/model.safetensors")["code"].shape == (2, 100)


def test_private_watermark_is_deterministic_after_adding_keys():
    run_with_private_key()
    expected = list_output_bytes()
    api.keygen("my.key", add=True)
    run_watermark_stages()
    assert list_output_bytes() == expected


@pytest.mark.parametrize("damage", ["flip", "truncate", "swap"])
def test_load_rejects_damaged_ciphertext(damage, monkeypatch):
    monkeypatch.setattr(encryption, "CHUNK_BYTES", 100 - encryption.TAG_BYTES)
    run_with_private_key()
    load_watermark(Path("models/watermark"))
    file = Path("models/watermark/model.safetensors.encrypted")
    content = file.read_bytes()
    damaged_contents = {
        "flip": content[:-1] + bytes([content[-1] ^ 1]),
        "truncate": content[:500],
        "swap": content[:300] + content[400:500] + content[300:400] + content[500:],
    }
    file.write_bytes(damaged_contents[damage])
    with pytest.raises(api.TripmarkError, match="Could not"):
        load_watermark(Path("models/watermark"))


def test_export_of_later_trigger_opens_with_only_its_key(monkeypatch):
    run_with_private_key(count=2)
    second_key = load_keys(Path("my.key"))[1:]
    mark_photo("../marked", trigger=1)
    api.export("../release", trigger=1)
    monkeypatch.chdir("..")
    shutil.rmtree("project")
    models = api.Models(export="release")
    np.testing.assert_equal(models.keys, second_key)
    verdict = check_marked_photo(models)
    assert (verdict.matching_bits, verdict.trained) == (100, True)


def list_pushed_outputs():
    """Return the outputs of `dvc.yaml` that DVC would push."""
    with Repo() as repository:
        return {output.def_path for output in repository.index.outs if output.can_push}


def test_private_key_disables_push_of_marked_images():
    shutil.copy(ROOT / "dvc.yaml", ".")
    shutil.copy(ROOT / "params.yaml", ".")
    Repo.init(no_scm=True).close()
    marked_outputs = {
        *(f"data/marked/{split}.parquet" for split in ("train", "validation", "test")),
        *(f"data/generated/{name}.parquet" for name in ("marked", "other_key", "distorted")),
        "data/tensors",
        "data/stressed",
    }
    assert preflight.disable_marked_image_push(Path("dvc.yaml"), load_project_params()) is None
    assert list_pushed_outputs() >= marked_outputs

    api.keygen("data/local/key/my.key")
    assert preflight.disable_marked_image_push(Path("dvc.yaml"), load_project_params())
    pushed_outputs = list_pushed_outputs()
    assert pushed_outputs.isdisjoint(marked_outputs)
    assert pushed_outputs >= {"models/watermark", "models/editor"}


def test_failed_audit_keeps_push_disabled(monkeypatch):
    Path("stages/audit").mkdir(parents=True)
    shutil.copy(ROOT / "stages/audit/pipeline.yaml", "stages/audit")
    monkeypatch.setattr("tripmark.commands.audit.start_dvc", lambda *_, **__: Mock(wait=lambda: 1))
    pipeline_file = Path("audit/dvc.yaml")
    assert "The audit failed" in run_command("audit").stderr
    api.keygen("data/local/key/my.key")
    assert preflight.disable_marked_image_push(pipeline_file, load_project_params())

    assert "The audit failed" in run_command("audit").stderr
    assert preflight.PUSH_DISABLED in pipeline_file.read_bytes()
