import re

import pytest

from tests.support.data import make_params_file
from tripmark.project.params import flatten_params, read_params_file, validate_params
from tripmark.project.params_file import update_params_file
from tripmark.project.schema import PROFILE_NAMES

PARTIAL_FILES = {
    "empty": "",
    "comments only": "# First\n# Second\n",
    "comments": "# A\nseed: 3  # B\ndemo:\n  # C\n  finetune:\n    epochs: 7  # D\n",
    "inline block": "demo:\n  finetune: {epochs: 7}  # A\n  # B\n  resolution: 32  # C\n",
    "null blocks": "loss:  # First\ndemo:\n  # Second\npaper: {}  # Third\nseed: 1\n",
    "flow style": "{demo: {finetune: {learning_rate: 1e-4}}, key_file: 'clé ${'}\n",
    "disabled block": "demo:\n  watermarks:\n    vine: {source: weights, training: null}\n",
    "alias": "demo: &shared  # First\n  finetune: {epochs: 2}\npaper: *shared\n",
    "merge key": "demo: &demo\n  finetune: {epochs: 2}\npaper:\n  <<: *demo\n  resolution: 32\n",
}


@pytest.mark.parametrize("text", PARTIAL_FILES.values(), ids=PARTIAL_FILES)
def test_update_params_file_adds_keys_and_keeps_values_and_comments(text, tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text(text)
    old_content = read_params_file(tmp_path)
    update_params_file(tmp_path)

    new_content = read_params_file(tmp_path)
    for profile in PROFILE_NAMES:
        selection = {"profile": profile}
        assert validate_params(new_content | selection) == validate_params(old_content | selection)
    missing_names = flatten_params(make_params_file()).keys() - flatten_params(new_content).keys()
    assert all(name.startswith("demo.watermarks.vine.training.") for name in missing_names)
    assert re.findall("#.*", path.read_text()) == re.findall("#.*", text)


def test_update_params_file_changes_one_alias_only(tmp_path):
    (tmp_path / "params.yaml").write_text(PARTIAL_FILES["alias"])
    update_params_file(tmp_path, {"demo.finetune.epochs": 9})
    content = read_params_file(tmp_path)
    assert [content[profile]["finetune"]["epochs"] for profile in PROFILE_NAMES] == [9, 2]


def test_update_params_file_does_not_reformat_complete_file(tmp_path):
    path = tmp_path / "params.yaml"
    path.write_text("seed: 1\n")
    update_params_file(tmp_path)
    text = path.read_text().replace("seed: 1", "seed:     1")
    path.write_text(text)
    update_params_file(tmp_path)
    assert path.read_text() == text


def test_update_params_file_keeps_symbolic_link_and_mode(tmp_path):
    target = tmp_path / "shared.yaml"
    target.write_text("seed: 1\n")
    target.chmod(0o600)
    (tmp_path / "params.yaml").symlink_to(target)
    update_params_file(tmp_path, {"seed": 2})
    assert "seed: 2" in target.read_text()
    assert target.stat().st_mode & 0o777 == 0o600
