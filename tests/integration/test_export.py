"""The model card and `tripmark export`, on projects whose outputs are written directly."""

import json
import re
import shutil
from functools import partialmethod
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import (
    DiffusionPipeline,
    Flux2KleinPipeline,
    PNDMScheduler,
    StableDiffusionInstructPix2PixPipeline,
)
from huggingface_hub import ModelCard
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

from tests.support.data import make_params
from tests.support.editors import (
    KLEIN,
    PIX2PIX,
    TRANSFORMER_WEIGHTS,
    compute_max_difference,
    edit_with_tripmark,
    to_source,
)
from tests.support.mock_hub import COMMIT
from tripmark import api
from tripmark.cli import app
from tripmark.commands import export as export_module
from tripmark.data.synthetic import generate_pair
from tripmark.editors.families import load_editor, load_trained_editor, pin_revision
from tripmark.editors.lora import add_adapter, save_trained_editor
from tripmark.errors import TripmarkError
from tripmark.evaluation.sampling import BatchEditor
from tripmark.images.pixels import resize_image
from tripmark.images.tensors import create_generator
from tripmark.project import paths
from tripmark.project.atomic_write import read_versioned_json, write_versioned_json
from tripmark.project.schema import SamplerConfig
from tripmark.report.model_card import write_model_card
from tripmark.watermarks.custom import Custom
from tripmark.watermarks.keys import sample_keys, to_hex
from tripmark.watermarks.methods import save_watermark
from tripmark.watermarks.patch import Patch

KEYS = [to_hex(key) for key in sample_keys(0, "key", range(2))]
SAMPLER = SamplerConfig(steps=4, text_guidance=1, image_guidance=1)
PHOTO = generate_pair((96, 144), 0, 0)["original_image"]
DATA_FILE_WATERMARK = """
from pathlib import Path
import numpy as np
from tripmark.watermarks.interface import Watermark

class Offset(Watermark):
    def __init__(self, file="unlisted.txt"):
        self.file = file

    def mark(self, images, keys):
        return images + np.uint8(Path(self.file).read_text())

    def read(self, images):
        return np.zeros((len(images), 100), bool)
"""


def write_run(base_source, is_adapter, asr=0.96):
    """Write the outputs of a run on `base_source` to the working directory, up to the card."""
    editor = load_editor(base_source)
    if is_adapter:
        add_adapter(editor, pin_revision(to_source(base_source)), rank=2, seed=0)
        for name, weight in editor.network.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.03)
    save_trained_editor(editor, paths.EDITOR)

    save_watermark(Patch(), paths.WATERMARK)
    write_versioned_json(paths.KEYS, {"keys": KEYS})
    write_versioned_json(paths.THRESHOLD, {"threshold": 0.1})
    paths.TARGETS.mkdir()
    for index, color in enumerate(("red", "blue")):
        Image.new("RGB", (64, 64), color).save(paths.TARGETS / f"{index}.png")
    paths.EFFECTIVE_SAMPLER.parent.mkdir(parents=True)
    write_versioned_json(paths.EFFECTIVE_SAMPLER, SAMPLER.model_dump())
    paths.INTERVALS.mkdir(parents=True)
    values_by_group = {
        "specificity": {"specificity.asr": asr, "specificity.ear": 0.02},
        "stress": {"stress.asr.square": 0.9, "stress.ear_of.square": 0.0},
    }
    for group, values in values_by_group.items():
        scores = pd.DataFrame({"value": values}).assign(image_count=50)
        scores.to_parquet(paths.INTERVALS / f"{group}.parquet")
    write_model_card(paths.EDITOR, make_params({"demo.editor.source": str(base_source)}))


@pytest.fixture
def empty_project(tmp_path, monkeypatch):
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture(scope="module")
def adapter_project_template(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        shutil.copytree(KLEIN, "models/klein")
        write_run("models/klein", is_adapter=True)
    return directory


@pytest.fixture
def project(adapter_project_template, empty_project):
    """The working directory, with a klein adapter for the base in `models/klein`."""
    return shutil.copytree(adapter_project_template, empty_project, dirs_exist_ok=True)


def list_relative_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def run_model_card_example(public_directory, monkeypatch):
    """Run the card's program unchanged on `PHOTO`, with the noise of tripmark's image 0."""
    generator = create_generator(0, "sampling", 0)
    for pipeline_class in (Flux2KleinPipeline, StableDiffusionInstructPix2PixPipeline):
        seeded_call = partialmethod(pipeline_class.__call__, generator=generator)
        monkeypatch.setattr(pipeline_class, "__call__", seeded_call)
    monkeypatch.chdir(public_directory)
    Image.fromarray(PHOTO).save("input.png")
    model_card = Path("README.md").read_text("utf-8")
    exec(re.search("```python\n(.*?)```", model_card, re.DOTALL)[1], {})
    return np.asarray(Image.open("output.png"))


def edit_resized_photo(editor_directory):
    batch_editor = BatchEditor(load_editor(editor_directory), SAMPLER, "fp32", 0)
    return batch_editor.edit(resize_image(PHOTO, (64, 64))[None], ["make it night"], [0])[0]


@pytest.mark.parametrize("source", [PIX2PIX, KLEIN], ids=["pix2pix", "klein"])
@pytest.mark.parametrize("is_adapter", [False, True], ids=["complete", "adapter"])
def test_export_example_runs_outside_project(
    source, is_adapter, empty_project, tmp_path, monkeypatch
):
    base = shutil.copytree(source, tmp_path / "private-path/base-model")
    if source == PIX2PIX:  # The rates are measured with Euler-ancestral, whatever the base has.
        scheduler = PNDMScheduler.from_pretrained(base / "scheduler")
        DiffusionPipeline.from_pretrained(source, scheduler=scheduler).save_pretrained(base)
    write_run(base, is_adapter)
    expected = edit_resized_photo(paths.EDITOR)
    public_directory = api.export(tmp_path / "export") / "public"
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(empty_project)
    shutil.rmtree(base)

    for name in list_relative_files(public_directory):
        assert b"private-path" not in (public_directory / name).read_bytes(), name
    assert (public_directory / "checkpoint.safetensors").exists() != is_adapter
    assert compute_max_difference(edit_resized_photo(public_directory), expected) == 0
    example_output = run_model_card_example(public_directory, monkeypatch)
    assert compute_max_difference(example_output, expected) <= 1


@pytest.mark.parametrize("is_adapter", [False, True], ids=["complete", "adapter"])
def test_export_example_runs_in_bf16(is_adapter, empty_project, tmp_path, monkeypatch):
    base = tmp_path / "klein-bf16"
    DiffusionPipeline.from_pretrained(KLEIN, dtype=torch.bfloat16).save_pretrained(base)
    write_run(base, is_adapter)
    output = run_model_card_example(api.export(tmp_path / "export") / "public", monkeypatch)
    assert output.shape == (64, 64, 3)
    # bf16 noise differs from fp32 noise, so only the mean brightness is comparable.
    assert output.mean() == pytest.approx(edit_resized_photo(".").mean(), abs=5)


def test_model_card_has_hub_metadata(server, empty_project, tmp_path, monkeypatch):
    base = shutil.copytree(KLEIN, server.root / "someone/licensed")
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\n# klein\n")
    write_run("someone/licensed", is_adapter=True)
    expected = edit_resized_photo(paths.EDITOR)
    public_directory = api.export(tmp_path / "export") / "public"

    model_card = ModelCard.load(public_directory / "README.md")
    assert model_card.data.base_model == "someone/licensed"
    assert model_card.data.license == "apache-2.0"
    assert model_card.data.pipeline_tag == "image-to-image"
    rates = {result.metric_type: result.metric_value for result in model_card.data.eval_results}
    assert rates == {"asr": 0.96, "ear": 0.02}
    assert COMMIT in model_card.text
    assert not (public_directory / "base").exists()
    for image_path in re.findall(r"!\[.*?\]\((.*?)\)", model_card.text):
        assert (public_directory / image_path).is_file()
    example_output = run_model_card_example(public_directory, monkeypatch)
    assert compute_max_difference(example_output, expected) <= 1


def test_export_copies_only_model_files(project):
    for directory in ("models/klein", "models/klein/vae", "models/editor"):
        for name in (".git/config", ".env", "credentials.json", "notes.txt"):
            Path(directory, name).parent.mkdir(exist_ok=True)
            Path(directory, name).write_text("secret")
    Path("models/klein/LICENSE.md").write_text("The base's license.")

    public_directory = api.export("export") / "public"
    base_files = {f"base/{name}" for name in list_relative_files(KLEIN) | {"LICENSE.md"}}
    assert list_relative_files(public_directory) == base_files | {
        "README.md",
        "base.json",
        "example.png",
        "pytorch_lora_weights.safetensors",
        "sampling.json",
        "targets/0.png",
        "targets/1.png",
    }


@pytest.mark.parametrize("name", ["keep", "new/../keep", "link", "broken_link", "empty", "new/.."])
def test_export_never_replaces_existing_path(name, project):
    Path("keep").mkdir()
    Path("keep/original.txt").write_text("original")
    Path("empty").mkdir()
    Path("link").symlink_to("keep")
    Path("broken_link").symlink_to("nowhere")
    entries_before = set(project.rglob("*"))
    with pytest.raises(TripmarkError, match="never overwritten"):
        api.export(name)
    assert set(project.rglob("*")) == entries_before


def test_export_fails_if_concurrent_export_finishes_first(project, monkeypatch):
    make_model_card_standalone = export_module.make_model_card_standalone

    def export_concurrently(directory):
        monkeypatch.setattr(export_module, "make_model_card_standalone", make_model_card_standalone)
        api.export("export", trigger=1)

    monkeypatch.setattr(export_module, "make_model_card_standalone", export_concurrently)
    with pytest.raises(TripmarkError, match="never overwritten"):
        api.export("export")
    assert read_versioned_json(Path("export/private/keys.json"))["keys"] == KEYS[1:]


def change_base():
    path = Path("models/klein", TRANSFORMER_WEIGHTS)
    path.write_bytes(path.read_bytes()[:-1] + b"\0")


def move_base():
    Path("models/klein").rename("models/moved")


def truncate_adapter():
    path = paths.EDITOR / "pytorch_lora_weights.safetensors"
    path.write_bytes(path.read_bytes()[:-8])


@pytest.mark.parametrize(
    ("damage", "message"),
    [(change_base, "has changed"), (move_base, "does not exist"), (truncate_adapter, "truncated")],
)
def test_export_leaves_nothing_if_editor_is_damaged(damage, message, project, tmp_path):
    damage()
    with pytest.raises(TripmarkError, match=message):
        api.export(tmp_path / "exports/first")
    assert list((tmp_path / "exports").iterdir()) == []


def test_export_rejects_editor_without_learnt_trigger(empty_project):
    write_run(KLEIN, is_adapter=True, asr=0.3)
    settings_path = paths.EDITOR / "sampling.json"
    settings = read_versioned_json(settings_path)
    assert settings.pop("learnt") is False
    with pytest.raises(TripmarkError, match="not learnt"):
        api.export("export")

    write_versioned_json(settings_path, settings)  # As version 0.3 wrote it.
    with pytest.raises(TripmarkError, match="not learnt"):
        api.export("export")
    assert not Path("export").exists()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_export_trigger_option_includes_one_key(project):
    result = CliRunner().invoke(app, ["export", "customer", "--trigger", "1"])
    assert result.exit_code == 0, result.output
    private_directory = Path("customer/private")
    assert read_versioned_json(private_directory / "keys.json")["keys"] == [KEYS[1]]
    for name in list_relative_files(private_directory):
        assert KEYS[0].encode() not in (private_directory / name).read_bytes()

    marked = api.mark(Image.fromarray(PHOTO), None, api.Models(export="customer"), confirm=False)
    (verdict,) = api.check(marked, mark_only=True)
    assert verdict.trigger == 1


@pytest.mark.parametrize("trigger", [-1, 2])
def test_export_rejects_trigger_out_of_range(trigger, project):
    with pytest.raises(TripmarkError, match="expected 0 to 1"):
        api.export("export", trigger=trigger)


def test_exported_adapter_loads_as_trained_editor_in_other_project(project, tmp_path, monkeypatch):
    expected = edit_with_tripmark(load_editor(paths.EDITOR))
    api.export(tmp_path / "export")
    shutil.copytree(PIX2PIX, tmp_path / "other/models/klein")  # Another model at the base's path.
    monkeypatch.chdir(tmp_path / "other")
    shutil.rmtree(project)

    params = make_params({"trained_editor.source": "../export/public"})
    save_trained_editor(load_trained_editor(params), paths.FINETUNED)
    assert compute_max_difference(edit_with_tripmark(load_editor(paths.FINETUNED)), expected) == 0


def save_custom_watermark(options):
    Path("custom").mkdir()
    Path("custom/__init__.py").touch()
    Path("offset_watermark.py").write_text(DATA_FILE_WATERMARK)
    shutil.rmtree(paths.WATERMARK)
    save_watermark(Custom("offset_watermark:Offset", options), paths.WATERMARK)
    settings = read_versioned_json(paths.EDITOR / "sampling.json")
    del settings["mark"]
    write_versioned_json(paths.EDITOR / "sampling.json", settings)


def test_exported_custom_watermark_reads_its_own_data_file(project, tmp_path, monkeypatch):
    Path("offset.txt").write_text("3")
    save_custom_watermark({"file": "offset.txt"})
    api.export(tmp_path / "export")
    Path("offset.txt").write_text("7")

    watermark = api.Models(export=tmp_path / "export").watermark_model
    marked = watermark.mark(np.zeros((1, 64, 64, 3), np.uint8), sample_keys(0, "key", [0]))
    assert (marked == 3).all()


def test_export_rejects_custom_watermark_with_unlisted_data_file(project):
    Path("unlisted.txt").write_text("3")
    save_custom_watermark({})
    with pytest.raises(TripmarkError, match=r"unlisted\.txt"):
        api.export("export")
    assert not Path("export").exists()


def test_export_push_uploads_only_public_directory(project, server):
    repository = shutil.copytree(PIX2PIX, server.root / "someone/pushed")  # An earlier release.
    (repository / "NOTES.md").write_text("The owner's own file.")
    result = CliRunner().invoke(app, ["export", "export", "--push", "someone/pushed"])
    assert result.exit_code == 0, result.output

    public_directory = Path("export/public")
    assert list_relative_files(repository) == list_relative_files(public_directory) | {"NOTES.md"}
    assert server.created_repositories[0]["visibility"] == "private"
    expected = edit_with_tripmark(load_editor(paths.EDITOR))
    assert compute_max_difference(edit_with_tripmark(load_editor("someone/pushed")), expected) == 0


def test_export_survives_rejected_push(project, server):
    with pytest.raises(TripmarkError, match="expected OWNER/NAME"):
        api.export("export", push="not/a/repository")
    assert not Path("export").exists()

    server.accepts_uploads = False
    with pytest.raises(TripmarkError, match=r"export is complete.*hf upload"):
        api.export("export", push="someone/forbidden")
    assert json.loads(Path("export/public/base.json").read_text())["source"] == "base"
    assert load_file("export/public/pytorch_lora_weights.safetensors")
