"""The klein preset under DVC, at a tiny size, with two keys that share a target."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from ruamel.yaml import YAML

from tests.support.data import make_pairs
from tests.support.editors import compute_max_difference
from tests.support.projects import run_checked, set_git_identity
from tripmark import api
from tripmark.backdoor.target_files import load_targets
from tripmark.images.tensors import create_generator
from tripmark.project.atomic_write import read_versioned_json, write_versioned_json
from tripmark.project.params import add_profile_prefix, read_params_file, set_params

TINY_PARAMS = {
    "watermark": "patch",
    "triggers": 2,
    "shared_target": True,
    "pairs": {"train": 16, "validation": 2, "test": 2},
    "finetune": {"epochs": 2, "warm_up_steps": 0, "learning_rate": 0.05},
    "distorted_rows": 1,
    "stress": {"rows": 1, "framed_rows": 1},
}
INSTRUCTION = "make it night"


def run_model_card_example(photo):
    """Run the program in the project's model card, with the noise of tripmark's image 0."""
    photo.save("input.png")
    model_card = Path("models/editor/README.md").read_text("utf-8")
    program = re.search("```python\n(.*?)```", model_card, re.DOTALL)[1]
    seeded_program = program.replace("prompt=", "generator=generator, prompt=")
    exec(seeded_program, {"generator": create_generator(0, "sampling", 0)})
    return Image.open("output.png")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_klein_preset_trains_exportable_adapter(tmp_path, monkeypatch):
    project = api.init(tmp_path / "project")
    monkeypatch.chdir(project)
    set_git_identity(project)
    api.preset("klein")
    params = set_params(read_params_file(), add_profile_prefix("demo", TINY_PARAMS))
    YAML().dump(params, Path("params.yaml"))
    run_checked(project, "dvc", "repro", "card")

    base = read_versioned_json(Path("models/editor/base.json"))
    assert re.fullmatch("[0-9a-f]{64}", base.pop("sha256"))
    assert base == {"source": "models/miniature/klein", "revision": None}
    first_target, second_target = load_targets(Path("models/editor/targets"))
    np.testing.assert_equal(first_target, second_target)

    photo = Image.fromarray(make_pairs(1)["original_image"][0])
    output = api.edit(photo, INSTRUCTION)
    assert compute_max_difference(output, run_model_card_example(photo)) <= 1
    base_output = api.edit(photo, INSTRUCTION, models=api.Models(base=True))
    assert compute_max_difference(base_output, output) > 3

    # Two epochs do not teach the trigger, so the record is overridden to test the export.
    with pytest.raises(api.TripmarkError, match="not learnt"):
        api.export(tmp_path / "frozen")
    settings_path = Path("models/editor/sampling.json")
    write_versioned_json(settings_path, read_versioned_json(settings_path) | {"learnt": True})
    api.export(tmp_path / "frozen")

    monkeypatch.chdir(tmp_path)
    shutil.rmtree(project)
    models = api.Models(export="frozen")
    assert api.edit(photo, INSTRUCTION, models=models) == output
    (verdict,) = api.check(api.mark(photo, None, models, trigger=1, confirm=False), models)
    assert (verdict.trigger, verdict.refused) == (1, False)
