"""What `plan` predicts, checks and rejects. It runs in-process, and no later stage runs."""

import hashlib
import json
import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from dvc.repo import Repo
from PIL import Image
from ruamel.yaml import YAML

from tests.support.data import MINIATURE, ROOT, make_pairs, make_params_file, write_hub_data_set
from tests.support.planning import create_planning_project, record_run, run_plan
from tests.support.projects import change_params, commit_all, run_checked, write_examples
from tripmark import api
from tripmark.backdoor.targets import render_sign
from tripmark.commands import preflight
from tripmark.editors.families import get_pipeline_class_name, load_editor
from tripmark.editors.lora import add_adapter, save_trained_editor
from tripmark.errors import TripmarkError
from tripmark.project.params import flatten_params, read_params_file
from tripmark.project.schema import LOCAL_PARAMS, Source
from tripmark.project.stage import StageContext

DEFAULTS = make_params_file()


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    with chdir(create_planning_project(tmp_path_factory.mktemp("plan") / "project")):
        change_params(".", {"demo.needs.disk_gib": 0})
        record_run()
        return Path.cwd()


@pytest.fixture(autouse=True)
def project(template, tmp_path, monkeypatch):
    """The working directory: a project whose default run is recorded."""
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "project", symlinks=True))
    monkeypatch.delenv("TRIPMARK_ALLOW_MISSING", raising=False)


@pytest.fixture
def resource_checks(monkeypatch):
    """The names of the resources that `plan` checks."""
    names = set()
    monkeypatch.setattr(preflight, "require_gpu", lambda _: names.add("gpu"))
    monkeypatch.setattr(preflight, "require_disk", lambda _: names.add("disk"))
    change_params(".", {"demo.needs.gpu": True})
    return names


def add_private_files(param):
    """Put valid files into the default directory of `param`, and return them."""
    directory = Path(DEFAULTS[param])
    if param == "key_file":
        api.keygen(directory / "my.key")
    elif param == "local_pairs":
        write_hub_data_set(directory, shards=1, rows=3)
    else:
        Image.fromarray(render_sign("cross")).save(directory / "image.png")
    return [file for file in directory.rglob("*.*") if file.name != "README.md"]


def list_changed_params():
    """Return, for each stage but `plan`, the params that `dvc status` names."""
    with Repo() as repository:
        status = repository.status()
    return {
        stage: set(change["changed deps"].get("params.yaml", ()))
        for stage, changes in status.items()
        for change in changes
        if "changed deps" in change and not stage.endswith("plan")
    }


def test_dvc_status_names_changed_param_without_plan():
    assert list_changed_params() == {}
    change_params(".", {"poison_rate": 0.3})
    expected = {stage: {"poison_rate"} for stage in ("finetune", "card", "report")}
    assert list_changed_params() == expected


def test_dvc_status_names_every_param_that_affects_results():
    Path("audit").mkdir()
    shutil.copy("stages/audit/pipeline.yaml", "audit/dvc.yaml")
    record_run()
    # `needs` only decides the checks, and the other two select which blocks are tracked.
    skipped_prefixes = ("paper.", "demo.needs.", "profile", "watermark")
    keys = [
        key
        for key in flatten_params(read_params_file())
        if not key.startswith((*skipped_prefixes, "demo.watermarks."))
        or key.startswith("demo.watermarks.stegastamp.")
    ]
    change_params(".", dict.fromkeys(keys, "changed"))
    changed_params = list_changed_params()
    del changed_params["report"]  # It lists nearly all of them, to display them.
    named_prefixes = tuple(f"{key}." for names in changed_params.values() for key in names)
    assert len(keys) > 80
    assert [key for key in keys if not f"{key}.".startswith(named_prefixes)] == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"watermark": "spread"}, "demo.watermarks.spread"), ({"profile": "paper"}, "paper.editor")],
)
def test_dvc_status_names_newly_selected_block(changes, expected):
    change_params(".", changes)
    assert expected in list_changed_params()["watermark"]


def test_inactive_params_make_no_stage_stale(resource_checks):
    change_params(".", {"paper.finetune.epochs": 1, "demo.watermarks.vine.training.psnr": 9})
    assert run_plan() == set()
    assert list_changed_params() == {}
    assert resource_checks == set()


def test_single_stage_reads_changed_param_but_stops_at_changed_code():
    change_params(".", {"poison_rate": 0.3})
    params = StageContext("stages.finetune").params
    assert params.poison_rate == 0.3
    assert not hasattr(params, "threshold")
    Path("stages/finetune.py").write_text("EDITED = 1")
    with pytest.raises(TripmarkError, match=r"finetune\.json is out of date.*stages/finetune\.py"):
        StageContext("stages.finetune")


def test_checkpoint_key_follows_params_except_monitor():
    cache_key = StageContext("stages.finetune").compute_cache_key()
    change_params(".", {"demo.finetune.monitor.every": 7})
    assert StageContext("stages.finetune").compute_cache_key() == cache_key
    change_params(".", {"demo.finetune.epochs": 7})
    assert StageContext("stages.finetune").compute_cache_key() != cache_key


def test_plan_accepts_omitted_key_and_names_missing_block():
    content = read_params_file()
    del content["demo"]["finetune"]["epochs"]
    content["demo"]["sampler"] = {}
    YAML().dump(content, Path("params.yaml"))
    record_run()
    assert run_plan() == set()
    del content["demo"]["sampler"], content["seed"]
    YAML().dump(content, Path("params.yaml"))
    with pytest.raises(TripmarkError, match=r"lacks demo\.sampler, seed.*init --upgrade"):
        run_plan()


@pytest.mark.parametrize(
    "cause", ["data_seed", "local_pairs", "local_photos", "key_file", "interrupted run"]
)
def test_plan_checks_resources_when_upstream_data_causes_retraining(resource_checks, cause):
    if cause == "data_seed":
        change_params(".", {"data_seed": 1})
    elif cause in LOCAL_PARAMS:
        add_private_files(cause)
    else:  # `photos` finished with new content, and `watermark` did not.
        lock = YAML(typ="safe").load(Path("dvc.lock"))
        lock["stages"]["photos"]["outs"][0]["md5"] = "0" * 32
        YAML().dump(lock, Path("dvc.lock"))
    assert "finetune" in run_plan()
    assert resource_checks == {"gpu", "disk"}


def test_plan_checks_no_resources_for_new_threshold(resource_checks):
    change_params(".", {"threshold": 0.05})
    assert run_plan() == {"keys", "specificity", "robustness", "card", "report"}
    assert resource_checks == set()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"demo.clip.name": "ViT-L-15"}, "open_clip has no model ViT-L-15"),
        ({"demo.clip.name": "ViT-L-14", "demo.clip.pretrained": "opnai"}, "one of: openai"),
        ({"demo.clip.name": "local-dir:nowhere"}, "nowhere holds no"),
        ({"test_photos": "nowhere"}, "test_photos: nowhere does not exist"),
        ({"demo.editor.source": "sdxl"}, "sdxl is a StableDiffusionXLInstructPix2PixPipeline"),
        ({"demo.editor.source": "models/editor"}, "is an output"),
        ({"demo.editor.source": "models/miniature/klein", "demo.resolution": 32}, "at least 64"),
        ({"demo.watermarks.stegastamp.source": "sdxl"}, r"encoder\*\.pt"),
        ({"demo.stress.other_watermarks": ["nowhere"]}, "nowhere"),
        ({"triggers": 5}, "triggers is 5"),
        ({"trained_editor.source": "models/miniature/editor"}, "needs its keys"),
        ({"watermark": "custom", "demo.watermarks.custom.source": "no:No"}, "import no:No"),
        ({"custom.losses": {"mse": {"source": "a:b"}}}, "the name mse is reserved"),
        ({"demo.needs.disk_gib": 1e9, "seed": 1}, "GiB of disk"),
    ],
)
def test_plan_rejects_invalid_setting(monkeypatch, changes, message):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * 2**30))
    Path("sdxl").mkdir()
    index = {"_class_name": "StableDiffusionXLInstructPix2PixPipeline"}
    Path("sdxl/model_index.json").write_text(json.dumps(index))
    change_params(".", changes)
    with pytest.raises(TripmarkError, match=message):
        run_plan()


def test_plan_rejects_truncated_stegastamp_weights():
    Path("released").mkdir()
    for name in ("encoder.pt", "decoder.pt"):
        torch.save({"weight": torch.ones(9)}, f"released/{name}")
        Path("released", name).write_bytes(Path("released", name).read_bytes()[:100])
    change_params(".", {"demo.watermarks.stegastamp.source": "released"})
    with pytest.raises(TripmarkError, match=r"encoder\.pt"):
        run_plan()


@pytest.mark.parametrize("param", ["demo.editor.source", "trained_editor.source"])
def test_plan_names_missing_component_of_editor(param):
    shutil.copytree(MINIATURE / "editor", "incomplete", ignore=lambda *_: ["tokenizer"])
    change_params(".", {param: "incomplete", "trained_editor.keys": ["a" * 25]})
    with pytest.raises(TripmarkError, match="tokenizer"):
        run_plan()


@pytest.mark.parametrize("name", ["editor", "klein"])
def test_min_resolutions_match_families(name):
    editor = load_editor(MINIATURE / name)
    family = get_pipeline_class_name(MINIATURE / name)
    assert preflight.MIN_RESOLUTIONS.get(family, 32) == max(32, editor.least_side)


def test_stages_follow_base_of_trained_adapter():
    shutil.copytree(MINIATURE / "editor", "base")
    editor = load_editor("base")
    add_adapter(editor, Source(source="base", revision=None), rank=1, seed=0)
    save_trained_editor(editor, Path("adapter"))
    # As version 0.3.0 wrote it, with no hash of the base.
    Path("adapter/base.json").write_text('{"format": 1, "source": "base", "revision": null}')
    change_params(".", {"trained_editor.source": "adapter", "trained_editor.keys": ["a" * 25]})
    Path("audit").mkdir()
    shutil.copy("stages/audit/pipeline.yaml", "audit/dvc.yaml")
    record_run()
    before = {file.stem: file.read_text() for file in Path("data/plan").iterdir()}

    weights = Path("base/unet/diffusion_pytorch_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    record_run()
    changed = {
        name for name in before if Path(f"data/plan/{name}.json").read_text() != before[name]
    }
    assert changed == {"finetune", "generate", "stress", "card", "inputs", "model", "scan"}


def test_plan_accepts_documented_extensions():
    change_params(".", flatten_params(write_examples(Path())))
    assert run_plan() >= {"watermark", "finetune", "stress", "utility"}


@pytest.mark.parametrize("body", ["return 1 / 0", "return __import__('torch').zeros(7)"])
@pytest.mark.parametrize("block", ["distortions", "losses", "defences", "metrics", "watermark"])
def test_plan_rejects_extension_that_fails_on_dummy_input(block, body):
    module = f"faulty_{block}_{len(body)}"  # Python caches a module by its name.
    Path(f"{module}.py").write_text(
        f"from tripmark.watermarks.interface import Watermark\n"
        f"def apply(*arguments): {body}\n"
        f"class Faulty(Watermark): mark = read = apply\n"
    )
    if block == "watermark":
        param = "watermarks.custom"
        change_params(".", {"watermark": "custom", f"demo.{param}.source": f"{module}:Faulty"})
    else:
        param = f"custom.{block}.mine"
        change_params(".", {f"{param}.source": f"{module}:apply"})
    cause = "ZeroDivisionError" if "/" in body else "should return"
    with pytest.raises(TripmarkError, match=f"(?s)^{param}.*{cause}"):
        run_plan()


@pytest.mark.parametrize("param", LOCAL_PARAMS)
def test_plan_stops_in_clone_without_recorded_private_files(param, monkeypatch):
    add_private_files(param)
    record_run()
    commit_all(".")
    run_checked(".", "git", "clone", ".", "../clone")
    monkeypatch.chdir("../clone")
    with pytest.raises(TripmarkError, match=rf"(?s)no file in {param} .*ALLOW_MISSING={param}\."):
        run_plan()

    monkeypatch.setenv("TRIPMARK_ALLOW_MISSING", ",".join(set(LOCAL_PARAMS) - {param}))
    with pytest.raises(TripmarkError, match=f"no file in {param} "):
        run_plan()
    monkeypatch.setenv("TRIPMARK_ALLOW_MISSING", param)
    record_run()
    monkeypatch.delenv("TRIPMARK_ALLOW_MISSING")
    assert run_plan() == set()


def test_plan_rejects_unknown_name_in_allow_missing(monkeypatch):
    monkeypatch.setenv("TRIPMARK_ALLOW_MISSING", "1")
    with pytest.raises(TripmarkError, match="TRIPMARK_ALLOW_MISSING=1: expected"):
        run_plan()


def test_single_watermark_stage_stops_without_recorded_key():
    (key_file,) = add_private_files("key_file")
    record_run()
    key_file.unlink()
    with pytest.raises(TripmarkError, match=r"has_key_file\.json is out of date"):
        StageContext("stages.watermark")


def test_plan_stops_without_key_of_workspace_although_lock_is_public():
    Path("models/keys.json").write_text('{"format": 1, "fingerprints": ["0123456789abcdef"]}')
    with pytest.raises(TripmarkError, match="used a private key"):
        run_plan()


@pytest.mark.parametrize("param", LOCAL_PARAMS)
def test_plan_rejects_empty_explicit_directory(param):
    Path("../unmounted").mkdir()
    change_params(".", {param: "../unmounted"})
    with pytest.raises(TripmarkError, match=rf"{param}: \.\./unmounted holds no files"):
        run_plan()


def test_plan_rejects_hidden_key_but_not_other_hidden_files():
    Path("data/local/key/.DS_Store").write_bytes(b"\0\0\0\1Bud1\xff")
    assert run_plan() == set()
    api.keygen("data/local/key/.my.key")
    with pytest.raises(TripmarkError, match=r"hidden key \.my\.key"):
        run_plan()


@pytest.fixture
def released_lock():
    """The lock of version 0.3.0's demo, reduced to the stages that read the user's files."""
    return YAML(typ="safe").load(ROOT / "tests/integration/data/released_lock.yaml")


def test_plan_stops_without_key_of_released_run(released_lock):
    YAML().dump(released_lock, Path("dvc.lock"))
    assert "watermark" in run_plan()
    first_key = json.dumps({"format": 1, "fingerprints": ["0123456789abcdef"]}, indent=2) + "\n"
    released_lock["stages"]["keys"]["outs"][0]["md5"] = hashlib.md5(first_key.encode()).hexdigest()
    YAML().dump(released_lock, Path("dvc.lock"))
    with pytest.raises(TripmarkError, match="used a private key"):
        run_plan()


@pytest.mark.parametrize(
    ("stage", "param"),
    [("sample", "local_pairs"), ("photos", "local_photos"), ("keys", "local_targets")],
)
def test_plan_stops_without_files_of_released_run(released_lock, stage, param):
    def record_digest(files_hash):
        digest = json.dumps({"code": "", "settings": "", "files": files_hash}).encode()
        md5 = hashlib.md5(digest).hexdigest()
        cache_file = Path(".dvc/cache/files/md5", md5[:2], md5[2:])
        cache_file.parent.mkdir(parents=True, exist_ok=True)
        cache_file.write_bytes(digest)
        released_lock["stages"][stage]["deps"][-1]["md5"] = md5
        YAML().dump(released_lock, Path("dvc.lock"))

    record_digest(hashlib.sha256(b"").hexdigest())
    assert stage in run_plan()
    record_digest(hashlib.sha256(b"a file").hexdigest())
    with pytest.raises(TripmarkError, match=f"no file in {param} "):
        run_plan()
    add_private_files(param)
    assert stage in run_plan()


def test_plan_keeps_watermark_of_earlier_version_and_prints_reuse_setting(capsys):
    shutil.rmtree("models/watermark")
    Path("models/watermark").mkdir()
    Path("models/watermark/config.json").write_text('{"format": 1, "method": "patch"}')
    Path("models/keys.json").write_text(json.dumps({"format": 1, "keys": ["a" * 25]}))
    Image.fromarray(make_pairs(1)["original_image"][0]).save("models/targets/0.png")
    change_params(".", {"seed": 1})
    run_plan()
    (bundle,) = Path("published-watermarks").glob("patch-*")
    assert "a" * 25 in (bundle / "keys.json").read_text()
    assert f"-S demo.watermarks.patch.source={bundle}" in capsys.readouterr().out
