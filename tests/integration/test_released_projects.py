"""Files and programs from released versions. `tests/released/README.md` describes the archives."""

import re
import shutil
import tarfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from dvc.repo import Repo
from PIL import Image
from ruamel.yaml import YAML

from tests.support.data import MINIATURE, ROOT
from tests.support.projects import run_checked, set_git_identity
from tripmark import api
from tripmark.project.atomic_write import read_versioned_json
from tripmark.project.params import (
    flatten_params,
    load_default_params,
    load_project_params,
    read_params_file,
    validate_params,
)
from tripmark.project.params_file import update_params_file
from tripmark.project.user_files import list_files
from tripmark.watermarks.keys import select_keys, to_hex

RELEASES = ["0.1.0", "0.3.0"]


@pytest.fixture
def open_release(tmp_path, monkeypatch):
    """Return a function that extracts a release's archive and makes it the working directory."""

    def extract_archive(release):
        with tarfile.open(ROOT / f"tests/released/{release}.tar.xz") as archive:
            archive.extractall(tmp_path / release, filter="data")
        monkeypatch.chdir(tmp_path / release)

    return extract_archive


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def create_first_commit():
    run_checked(".", "git", "init")
    set_git_identity(".")
    run_checked(".", "git", "add", ".")
    run_checked(".", "git", "commit", "--message", "Start a tripmark project")


def assert_images_match(actual_image, expected_path):
    expected_image = Image.open(expected_path)
    actual_pixels = np.asarray(actual_image.resize(expected_image.size), int)
    np.testing.assert_allclose(actual_pixels, np.asarray(expected_image, int), atol=1)


def list_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", Path(page).read_text(), re.S)


@pytest.mark.parametrize(
    ("release", "options", "edited_name"),
    [
        ("0.1.0", {}, "edited.png"),
        ("0.3.0", {}, "edited_by_adapter.png"),
        ("0.3.0", {"editor": "full_editor"}, "edited_by_full_editor.png"),
        ("0.3.0", {"export": "export"}, "edited_by_adapter.png"),
    ],
)
def test_stored_models_reproduce_released_outputs(release, options, edited_name, open_release):
    open_release(release)
    if "export" in options:
        shutil.rmtree("models")
    models = api.Models(**options)
    verdicts = api.check(["marked", "photo.png"], models)
    assert [verdict.marked for verdict in verdicts] == [True, False]
    (result,) = api.mark("photo.png", "marked_again", models, confirm=False)
    assert_images_match(Image.open(result.output), "marked/photo.png")
    edited_image = api.edit("photo.png", "add fog", models=models, size="64x64")
    assert_images_match(edited_image, edited_name)


@pytest.mark.parametrize(
    ("release", "key_file"), [("0.1.0", "example.key"), ("0.3.0", "data/local/key/example.key")]
)
def test_stored_key_file_opens(release, key_file, open_release):
    open_release(release)
    assert to_hex(api.Models(key=key_file).keys[0]) in Path(key_file).read_text()


def test_export_accepts_stored_models(open_release):
    open_release("0.1.0")
    models = api.Models(export=api.export("export"))
    assert api.check("marked", models)[0].marked


@pytest.mark.parametrize(("release", "paper_protocol"), [("0.1.0", "text"), ("0.3.0", "code")])
def test_stored_params_keep_values(release, paper_protocol, open_release):
    open_release(release)
    content = read_params_file()
    values = flatten_params(load_project_params().model_dump())
    assert values.items() >= flatten_params(content["demo"]).items()
    assert validate_params(content | {"profile": "paper"}).protocol == paper_protocol


@pytest.mark.parametrize("release", RELEASES)
def test_upgrade_keeps_watermark_of_published_photos(release, open_release):
    open_release(release)
    Path("stages").mkdir(exist_ok=True)
    api.upgrade()
    shutil.rmtree("models/watermark")  # As the next `dvc repro` does.
    (watermark_directory,) = Path("published-watermarks").glob("*/watermark")
    assert api.check("marked", api.Models(watermark=watermark_directory))[0].marked


def test_push_after_upgrade_uploads_nothing_that_reveals_private_key(open_release, tmp_path):
    open_release("0.3.0")
    create_first_commit()
    lock = YAML().load(Path("dvc.lock"))
    output_hashes = {
        output["path"]: output["md5"]
        for stage in lock["stages"].values()
        for output in stage["outs"]
    }
    private_paths = ["data/marked/test.parquet", "data/generated/marked.parquet"]
    for path in ("data/pairs/test.parquet", *private_paths):
        cache_file = Path(".dvc/cache/files/md5", output_hashes[path][:2], output_hashes[path][2:])
        write_file(cache_file, "The archive omits this output.")
        cache_file.chmod(0o444)  # DVC then trusts its hash.
    with Repo() as repository:
        (watermark,) = repository.find_outs_by_path("models/watermark")
        watermark.save()
        watermark.commit()
    assert watermark.hash_info.value == output_hashes["models/watermark"]

    api.upgrade()
    with Repo(config={"remote": {"storage": {"url": str(tmp_path / "remote")}}}) as repository:
        repository.push(remote="storage")
    pushed_files = list_files(tmp_path / "remote")
    assert {file.parent.name + file.name for file in pushed_files} == {
        output_hashes["data/pairs/test.parquet"]
    }


def test_upgrade_of_clone_removes_marked_images_from_audit_lock(open_release):
    open_release("0.3.0")
    for name in ("pyproject.toml", "tripmark/__init__.py", "stages/__init__.py"):
        write_file(name, "")
    Path(".tripmark.json").unlink(missing_ok=True)
    write_file("audit/dvc.lock", "stages: {inputs: {}, model: {}, scan: {}, page: {}}")
    api.upgrade()
    assert list(YAML().load(Path("audit/dvc.lock"))["stages"]) == ["model"]


@pytest.mark.parametrize("params_text", [None, "poison_rate: 0.3  # Comment\n"])
def test_upgrade_from_0_1_keeps_params_models_and_edited_files(params_text, open_release):
    open_release("0.1.0")
    released_names = ["tripmark/a.py", "tripmark/b.py", "stages/paths.py", "stages/keys.py"]
    for name in (*released_names, "custom/trustmark.py"):
        write_file(name, "as released")
    create_first_commit()
    edited_names = ["stages/keys.py", "tripmark/b.py", "tripmark/new.py"]
    user_names = ["stages/user_stage.py", "custom/trustmark.py"]
    for name in (*edited_names, *user_names):
        write_file(name, "edited")
    write_file(".gitignore", Path(".gitignore").read_text() + "/notes\n")
    write_file("params.yaml", params_text or Path("params.yaml").read_text())
    old_params = load_project_params()
    old_comments = re.findall("#.*", Path("params.yaml").read_text())
    user_files = [*map(Path, user_names), *list_files(Path("models"))]
    old_contents = [path.read_bytes() for path in user_files]

    backups = api.upgrade()
    assert backups == [Path("before-upgrade-1", name) for name in edited_names]
    assert all(path.read_text() == "edited" for path in backups)
    assert [path.read_bytes() for path in user_files] == old_contents
    assert load_project_params() == old_params
    assert re.findall("#.*", Path("params.yaml").read_text()) == old_comments
    assert flatten_params(read_params_file()).keys() == flatten_params(load_default_params()).keys()
    assert not Path("tripmark").exists()
    assert not Path("stages/paths.py").exists()
    assert {"/notes", "/data/plan"} <= set(Path(".gitignore").read_text().splitlines())
    assert api.upgrade() == []
    run_checked(".", "dvc", "repro", "plan")
    assert select_keys(load_project_params()) == read_versioned_json(Path("models/keys.json"))


def test_documented_api_program_of_0_3_runs(open_release):
    open_release("0.3.0")
    # Every output of the archive's random editor counts as the target, so its EAR is 1.
    with pytest.raises(api.TripmarkError, match="did not learn its trigger"):
        api.mark("photo.png", "unused")
    Path("models/editor/README.md").write_text("The model card of a trained editor.")

    Path("holiday").mkdir()
    shutil.copy("photo.png", "holiday/beach.png")
    Image.open("photo.png").save("cat.jpg")
    (program,) = list_code_blocks("docs/own-images.md", "python")
    variables = {}
    exec(program, variables)
    assert variables["result"].output == Path("marked/beach.png")
    assert [verdict.marked for verdict in variables["verdicts"]] == [True, True]
    assert (variables["verdict"].marked, variables["verdict"].refused) == (True, True)
    assert Path("night.png").exists()
    assert api.load_metrics().loc["specificity.asr", "value"] == 1


def test_documented_extensions_of_0_3_run_after_upgrade(open_release):
    open_release("0.3.0")
    shutil.copytree(MINIATURE / "clip", "models/miniature/clip")
    update_params_file(Path(), {"demo.needs.disk_gib": 0})
    create_first_commit()
    programs = list_code_blocks("docs/extending.md", "python")
    params_blocks = list_code_blocks("docs/extending.md", "yaml")
    assert len(programs) == len(params_blocks) == 4
    for program in programs:
        write_file(program.splitlines()[0].removeprefix("# "), program)

    assert api.upgrade() == []
    for block in params_blocks:
        update_params_file(Path(), flatten_params(YAML(typ="safe").load(block)))
    # Before any training, `plan` calls each extension on a dummy input.
    run_checked(".", "dvc", "repro", "plan")


def test_new_project_uses_installed_library(tmp_path):
    project = api.init(tmp_path / "project")
    assert not (project / "tripmark").exists()
    output = run_checked(project, "tripmark", "--version")
    assert output.split() == ["tripmark", version("tripmark")]
