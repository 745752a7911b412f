"""A stateful property test: no sequence of commands changes an original or loses a watermark."""

import shutil
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.support.commands import save_photo
from tests.support.watermark_runs import (
    create_stage_inputs,
    mock_watermark_training,
    run_watermark_stages,
)
from tripmark import api
from tripmark.project.params import load_project_params

pytestmark = pytest.mark.filterwarnings("ignore:The key is public", "ignore:This editor")


class ProjectLifecycle(RuleBasedStateMachine):
    def __init__(self, template, directory, monkeypatch):
        super().__init__()
        monkeypatch.chdir(shutil.copytree(template, directory))
        self.names = (f"name-{index}" for index in count())
        self.originals = {file: file.read_bytes() for file in Path("photos").iterdir()}
        self.triggers_by_photo = {}
        self.photos_by_export = {}

    @rule(key_count=st.integers(1, 2))
    def replace_private_key(self, key_count):
        for file in Path().glob("*.key"):
            file.unlink()
        name = f"{next(self.names)}.key"
        api.keygen(name, key_count)
        run_watermark_stages({"key_file": name, "triggers": key_count, "shared_target": True})

    @precondition(lambda self: any(Path().glob("*.key")))
    @rule()
    def add_private_key(self):
        key_count = len(api.keygen(next(Path().glob("*.key")), add=True))
        run_watermark_stages({"triggers": min(key_count, 3), "shared_target": True})

    @rule(name=st.sampled_from(["hardened", "faint"]))
    def apply_preset(self, name):
        api.preset(name)
        run_watermark_stages()

    @rule(seed=st.integers(0, 9), method=st.sampled_from(["stegastamp", "spread"]))
    def set_seed_and_method(self, seed, method):
        run_watermark_stages({"seed": seed, "watermark": method})

    @rule(out=st.sampled_from(["marked/{}", "new/../photos", "photos"]), data=st.data())
    def mark_photos(self, out, data):
        trigger = data.draw(st.integers(0, load_project_params().triggers - 1))
        out = out.format(next(self.names))
        (result,) = api.mark("photos", out, trigger=trigger, overwrite=True, confirm=False)
        assert (result.error is None) == out.startswith("marked")
        if result.output:
            self.triggers_by_photo[result.output] = trigger

    @rule()
    def export_models(self):
        with pytest.raises(api.TripmarkError):
            api.export("new/../photos")
        directory = api.export(f"exports/{next(self.names)}")
        models = api.Models(export=directory)
        (result,) = api.mark("photos", next(self.names), models, confirm=False)
        self.photos_by_export[directory] = result.output

    @precondition(lambda self: Path("models/watermark/model.safetensors").exists())
    @rule()
    def upgrade_after_unrecorded_marking(self):
        """Mark as earlier versions did, which kept no watermark and wrote no metadata.json."""
        Path("models/watermark/metadata.json").unlink(missing_ok=True)
        bundles = set(Path().glob("published-watermarks/[!.]*"))
        (result,) = api.mark("photos", next(self.names), confirm=False)
        self.triggers_by_photo[result.output] = 0
        for bundle in set(Path().glob("published-watermarks/[!.]*")) - bundles:
            shutil.rmtree(bundle)
        api.upgrade()

    @invariant()
    def assert_originals_unchanged(self):
        assert {file: file.read_bytes() for file in Path("photos").iterdir()} == self.originals

    @invariant()
    def assert_marked_photos_detected(self):
        if self.triggers_by_photo:
            verdicts = api.check(self.triggers_by_photo, mark_only=True)
            assert {verdict.path: verdict.trigger for verdict in verdicts} == self.triggers_by_photo
        for directory, photo in self.photos_by_export.items():
            assert api.check(photo, api.Models(export=directory), mark_only=True)[0].marked


def test_command_sequences_preserve_originals_and_watermarks(tmp_path, monkeypatch):
    template = api.init(tmp_path / "template")
    monkeypatch.chdir(template)
    mock_watermark_training(monkeypatch)
    create_stage_inputs()
    save_photo("photos/a.png")
    run_watermark_stages()
    directories = (tmp_path / f"project-{index}" for index in count())
    run_state_machine_as_test(
        lambda: ProjectLifecycle(template, next(directories), monkeypatch),
        settings=settings(max_examples=5, stateful_step_count=10, phases=["generate"]),
    )
