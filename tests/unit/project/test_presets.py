from pathlib import Path

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from tests.support.data import make_params, make_params_file
from tripmark.cli import app
from tripmark.errors import TripmarkError
from tripmark.project.params import load_project_params, read_params_file, validate_params
from tripmark.project.params_file import format_default_params_file
from tripmark.project.presets import PRESET_FILES, apply_preset, load_preset
from tripmark.project.schema import PROFILE_NAMES, HardeningConfig


@pytest.fixture(autouse=True)
def params_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "params.yaml"
    path.write_text("seed: 0\n")
    return path


def run_preset(*names):
    return CliRunner().invoke(app, ["preset", *names]).output


def load_profile(profile):
    return validate_params(read_params_file() | {"profile": profile})


def test_preset_command_lists_presets():
    names = [line.split()[0] for line in run_preset().splitlines()]
    assert names == ["defaults", "faint", "hardened", "klein", "paper"]
    assert "There is no preset hard." in run_preset("hard")


@pytest.mark.parametrize(
    "text", ["poison_rate: 0.2\n", format_default_params_file()], ids=["partial", "complete"]
)
def test_preset_command_undoes_previous_preset(text, params_path, monkeypatch):
    params_path.write_text("# User comment\n" + text)
    Path("reports").mkdir()
    monkeypatch.chdir("reports")
    assert "demo.finetune.optimizer: adamw -> muon" in run_preset("hardened")
    hardened = load_project_params()
    assert (hardened.poison_rate, hardened.finetune.decoys) == (0.4, 0.65)
    assert "already" in run_preset("hardened")

    run_preset("faint")
    assert load_project_params().method.masked
    run_preset("klein")
    assert load_project_params().editor.source == "models/miniature/klein"
    run_preset("hardened")
    assert load_project_params() == hardened
    assert params_path.read_text().startswith("# User comment\n")


def test_apply_preset_keeps_user_editor_and_sampler(params_path):
    params_path.write_text("demo: {editor: {source: custom-editor}, sampler: {steps: 7}}")
    apply_preset("hardened")
    params = load_project_params()
    assert (params.editor.source, params.sampler.steps) == ("custom-editor", 7)


def test_apply_preset_sets_both_profiles():
    apply_preset("klein")
    assert load_profile("paper").editor.source == "black-forest-labs/FLUX.2-klein-4B"
    assert load_profile("paper").editor.revision is None
    for params in map(load_profile, PROFILE_NAMES):
        assert params.finetune.lora_rank > 0
        assert params.sampler.steps == params.finetune.monitor.sampler.steps == 4


def test_preset_command_combines_editor_and_recipe_in_either_order(params_path):
    run_preset("klein", "hardened")
    for params in map(load_profile, PROFILE_NAMES):
        assert "klein" in params.editor.source
        assert params.finetune.lora_rank > 0
        assert params.watermark == "spread"
        assert params.finetune.framing
    content = read_params_file()
    params_path.write_text("seed: 0\n")
    run_preset("hardened", "klein")
    assert read_params_file() == content


def test_load_preset_applies_combination_file_last():
    combination = YAML(typ="safe").load(PRESET_FILES["klein+hardened"])
    name = "demo.finetune.learning_rate"
    assert load_preset("klein hardened", "demo")[name] == combination[name]
    assert load_preset("hardened", "demo")[name] != combination[name]


def test_apply_preset_rejects_two_recipes(params_path):
    with pytest.raises(TripmarkError, match="faint and hardened set the same params"):
        apply_preset("hardened", "faint")
    assert params_path.read_text() == "seed: 0\n"


@pytest.mark.parametrize("file_name", PRESET_FILES)
def test_defaults_preset_undoes_every_preset(file_name, params_path):
    params_path.write_text("key_file: private.key\n")
    apply_preset(*file_name.split("+"))
    apply_preset("defaults")
    assert read_params_file() == make_params_file({"key_file": "private.key"})


@pytest.mark.parametrize("names", ["paper", "klein paper"])
def test_paper_preset_turns_off_hardening(names):
    finetune = make_params(load_preset(names, "demo")).finetune
    paper_finetune = make_params({"profile": "paper"}).finetune
    for name in (*HardeningConfig.model_fields, "pooled", "redraw_poison"):
        assert getattr(finetune, name) == getattr(paper_finetune, name)
