"""Which stages' digests change with code, files and defaults."""

import ast
import json
import shutil
from contextlib import chdir
from functools import cache
from pathlib import Path

import grimp
import pytest
from ruamel.yaml import YAML

from tests.support.data import ROOT, make_params, make_params_file
from tests.support.planning import create_planning_project
from tripmark import api
from tripmark.project import digests
from tripmark.project.digests import compute_stage_digests, load_stage_definitions
from tripmark.project.hashing import HashCache
from tripmark.project.module_summary import summarize_module
from tripmark.project.params import read_params_file

STAGES = load_stage_definitions(ROOT / "dvc.yaml")
INSTRUCT_PIX2PIX = "StableDiffusionInstructPix2PixPipeline"
TRAINING_STAGES = {"sample", "photos", "watermark", "precompute", "finetune"}
EXTENSIONS = {
    "watermark": "custom",
    "demo.watermarks.custom.source": "custom.tints:Tints",
    "custom.losses": {"absolute": {"source": "custom.absolute:absolute"}},
    "custom.distortions": {"posterize": {"source": "custom.posterize:posterize"}},
}


def compute_digests(changes=None, family=INSTRUCT_PIX2PIX):
    editors = {name: {"families": [family], "base_files": {}} for name in STAGES}
    return compute_stage_digests(STAGES.values(), make_params(changes), editors)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """A project and, beside it, a copy of the library. Their modules' summaries are cached."""
    directory = tmp_path_factory.mktemp("template")
    shutil.copytree(ROOT / "tripmark", directory / "tripmark", ignore=lambda *_: ["__pycache__"])
    with chdir(create_planning_project(directory / "project")):
        compute_digests()
    return directory


@pytest.fixture(autouse=True)
def project(template, tmp_path, monkeypatch):
    shutil.copytree(template, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(digests, "LIBRARY_DIRECTORY", tmp_path / "tripmark")
    monkeypatch.setattr(digests, "read_params_file", cache(read_params_file))  # Slow to parse.


def append_text(file, text):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    with Path(file).open("a") as stream:
        stream.write(text)


def find_changed_stages(before, after):
    return {name for name in STAGES if before[name] != after[name]}


def find_affected_stages(file, changes=None, family=INSTRUCT_PIX2PIX):
    """Append a statement to `file`, and return the stages whose digests change."""
    assert Path(file).exists()
    before = compute_digests(changes, family)
    append_text(file, "\nEDITED = 1\n")
    return find_changed_stages(before, compute_digests(changes, family))


@pytest.mark.parametrize(
    ("file", "stage"),
    [
        ("evaluation/rates.py", "specificity"),
        ("images/metrics.py", "specificity"),
        ("evaluation/utility.py", "utility"),
        ("evaluation/quality.py", "quality"),
        ("images/distortions.py", "generate"),
        ("report/model_card.py", "card"),
        ("report/templates/card.md.jinja", "card"),
        ("report/templates/page.html.jinja", "report"),
        ("report/figures.py", "report"),
        ("project/presets/paper.yaml", "report"),
    ],
)
def test_evaluation_code_change_retrains_nothing(file, stage):
    affected_stages = find_affected_stages(f"../tripmark/{file}")
    assert stage in affected_stages
    assert affected_stages.isdisjoint(TRAINING_STAGES)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("../tripmark/evaluation/monitor.py", set()),
        ("../tripmark/project/schema.py", set()),
        ("../tripmark/backdoor/losses.py", {"finetune"}),
        ("../tripmark/watermarks/training.py", {"watermark"}),
        ("../tripmark/watermarks/vine.py", set()),
        ("../tripmark/editors/klein.py", set()),
        ("../tripmark/editors/lora_files.py", {"finetune", "generate", "stress", "card"}),
        ("../tripmark/images/tiff.py", {"sample", "photos", "keys"}),
        ("../tripmark/data/synthetic/edits.yaml", {"sample", "photos"}),
        ("stages/finetune.py", {"finetune"}),
        ("custom/posterize.py", set()),  # No param names it.
    ],
)
def test_code_change_affects_only_stages_that_use_it(file, expected):
    assert find_affected_stages(file) - {"report"} == expected


def test_digest_follows_selected_watermark_and_family():
    affected_stages = find_affected_stages("../tripmark/watermarks/vine.py", {"watermark": "vine"})
    assert affected_stages >= {"watermark", "precompute", "stress", "quality"}
    affected_stages = find_affected_stages(
        "../tripmark/editors/klein.py", family="Flux2KleinPipeline"
    )
    assert affected_stages >= {"precompute", "finetune", "generate", "stress"}


def test_stress_digest_follows_methods_of_other_watermarks():
    append_text("other/config.json", '{"format": 1, "method": "vine"}')
    changes = {"demo.stress.other_watermarks": ["other"]}
    assert find_affected_stages("../tripmark/watermarks/vine.py", changes) - {"report"} == {
        "stress"
    }


def test_comments_docstrings_and_layout_of_every_module_change_no_digest():
    before = compute_digests()
    for file in (*Path("../tripmark").rglob("*.py"), *Path("stages").rglob("*.py")):
        append_text(file, '\n\n# A comment.\n"""A docstring."""\n')
    assert compute_digests() == before


def test_module_hash_distinguishes_exactly_different_programs():
    programs = [
        *("x = 0", "x = False", "x = None", "x = ''", "x = '0'", "x = b''", "x = 0.0", "x = ..."),
        *("x = []", "x = [[]]", "x = y[1:]", "x = y[:1]", "x = {**y}", "x = {None: y}"),
        *("def f(*, a, b=1): pass", "def f(*, a=1, b): pass", "from . import x", "import x"),
        *("if x:\n a\n b", "if x:\n a\nb", "if x:\n a\nelse:\n b"),
    ]
    hashes = set()
    with HashCache() as hash_cache:
        for index, program in enumerate(programs):
            original, reformatted = Path(f"original_{index}.py"), Path(f"reformatted_{index}.py")
            original.write_text(program)
            reformatted.write_text(f'"""Docstring."""\n{ast.unparse(ast.parse(program))}  # Note')
            code_hash = summarize_module(original, hash_cache).code_hash
            assert summarize_module(reformatted, hash_cache).code_hash == code_hash
            hashes.add(code_hash)
    assert len(hashes) == len(programs)


def test_digest_covers_all_imports_that_grimp_finds():
    with chdir(ROOT):
        graph = grimp.build_graph("stages", "tripmark", cache_dir=None)
    for module in digests.EXCLUDED_MODULES:
        if not graph.find_children(module):  # Removing a package would remove its modules.
            graph.remove_module(module)
    stage_digests = compute_digests()

    def assert_covered(stage):
        files = json.loads(stage_digests[stage])["code"]
        modules = {file.removesuffix(".py").removesuffix("/__init__") for file in files}
        expected = graph.find_upstream_modules(f"stages.{stage}")
        assert {module.replace(".", "/") for module in expected} <= modules

    for stage in ("sample", "photos", "keys"):
        assert_covered(stage)
    graph.remove_module(digests.IMAGE_DECODER_MODULE)
    for stage in ("finetune", "generate", "stress"):
        assert_covered(stage)
    for module in digests.TRAINED_EDITOR_MODULES:
        graph.remove_module(module)
    for stage in STAGES:
        assert_covered(stage)


@pytest.mark.parametrize(
    ("code", "file"),
    [
        ("", "custom/posterize.py"),
        ("from custom.helper import value", "custom/helper.py"),
        ("from . import helper", "custom/helper.py"),
        ("from .package.helper import value", "custom/package/helper.py"),
        ("import custom.package.helper", "custom/package/__init__.py"),
        ("import helper", "helper.py"),
        ("open('custom/table.bin')", "custom/table.bin"),
        ("Path(__file__).parent / 'table.bin'", "custom/table.bin"),
        ("Path('custom/tables').iterdir()", "custom/tables/first.bin"),
        ("open('assets/table.bin')", "assets/table.bin"),
    ],
)
def test_distortion_imports_and_data_affect_only_stress(code, file):
    append_text("custom/posterize.py", code)
    append_text(file, "")
    assert find_affected_stages(file, EXTENSIONS) == {"stress", "report"}


def test_loss_change_affects_only_finetune():
    assert find_affected_stages("custom/absolute.py", EXTENSIONS) == {"finetune", "report"}


def test_data_file_with_computed_name_affects_every_extension():
    append_text("custom/weights.bin", "")
    affected_stages = find_affected_stages("custom/weights.bin", EXTENSIONS)
    assert affected_stages >= {"watermark", "precompute", "finetune", "stress", "quality"}


def test_extension_string_that_spells_output_is_not_followed():
    append_text("custom/posterize.py", "NAMES = ['', '.', '..', '/', 'models', 'models/keys.json']")
    append_text("models/keys.json", "")
    assert find_affected_stages("models/keys.json", EXTENSIONS) == set()


def test_extension_log_and_unused_invalid_module_are_not_followed():
    append_text("custom/posterize.py", "open('log.txt', 'a')")
    append_text("custom/unused.py", "def (")
    append_text("log.txt", "A line.")
    assert find_affected_stages("log.txt", EXTENSIONS) == set()


def test_comment_in_custom_watermark_affects_watermark_stage():
    """A stored custom watermark does not load after any change to its file."""
    before = compute_digests(EXTENSIONS)
    append_text("custom/tints.py", "# A comment.")
    assert "watermark" in find_changed_stages(before, compute_digests(EXTENSIONS))


@pytest.mark.parametrize(
    ("param", "value", "expected"),
    [
        ("demo.editor.source", "../out", {"precompute", "finetune", "generate", "latent_residual"}),
        ("trained_editor.source", "../out", {"finetune"}),
        ("trained_editor.base", "../out", {"finetune"}),
        ("demo.clip.name", "local-dir:../out", {"utility"}),
        ("demo.stress.other_watermarks", ["../out"], {"stress"}),
        ("demo.watermarks.stegastamp.source", "../out", {"watermark"}),
        ("local_pairs", "../out", {"sample"}),
        ("key_file", "../out", {"keys"}),
    ],
)
def test_file_in_named_directory_affects_its_readers(param, value, expected):
    append_text("../out/unet/weights.safetensors", "")
    assert find_affected_stages("../out/unet/weights.safetensors", {param: value}) >= expected


def test_key_file_change_leaves_watermark_digest():
    api.keygen("my.key")
    assert find_affected_stages("my.key", {"key_file": "my.key"}) == {"keys"}


def test_digest_holds_only_defaults_of_omitted_params(monkeypatch):
    assert compute_digests({"demo.finetune.epochs": 7, "seed": 1}) == compute_digests()

    content = make_params_file()
    del content["demo"]["finetune"]["epochs"]
    monkeypatch.setattr(digests, "read_params_file", lambda: content)
    digest = json.loads(compute_digests({"demo.finetune.epochs": 7})["finetune"])
    assert digest["defaults"] == {"demo.finetune.epochs": 7}


def test_digest_holds_no_key_absolute_path_or_private_file_name(tmp_path):
    api.keygen(tmp_path / "my.key")
    append_text(tmp_path / "pairs/patient.jpg", "")
    append_text(tmp_path / "editor/weights.bin", "")
    append_text("custom/posterize.py", f"open({str(tmp_path / 'editor/weights.bin')!r})")
    changes = EXTENSIONS | {
        "key_file": str(tmp_path / "my.key"),
        "local_pairs": str(tmp_path / "pairs"),
        "demo.editor.source": str(tmp_path / "editor"),
    }
    text = "".join(compute_digests(changes).values())
    (key,) = json.loads((tmp_path / "my.key").read_text())["keys"]
    assert all(label in text for label in ("editor.source/weights.bin", "key_file", "local_pairs"))
    assert not any(secret in text for secret in (key, tmp_path.name, "patient"))


def test_clones_have_equal_digests(template, monkeypatch):
    expected = compute_digests(EXTENSIONS)
    monkeypatch.chdir(template / "project")
    monkeypatch.setattr(digests, "LIBRARY_DIRECTORY", ROOT / "tripmark")
    assert compute_digests(EXTENSIONS) == expected


def test_load_stage_definitions_ignores_user_stages():
    pipeline = YAML(typ="safe").load(Path("dvc.yaml"))
    pipeline["stages"] |= {
        "notes": {"cmd": "echo", "meta": {"owner": "me"}},
        "scalar": {"cmd": ["echo", "echo"], "meta": "text", "deps": ["data/plan/keys.json"]},
        "loop": {"foreach": [1, 2], "do": {"cmd": "echo ${item}", "meta": {"params": 1}}},
    }
    YAML().dump(pipeline, Path("dvc.yaml"))
    assert load_stage_definitions(Path("dvc.yaml")) == STAGES
