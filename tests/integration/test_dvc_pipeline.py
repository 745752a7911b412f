"""The whole pipeline under DVC, in a copy of the project.

It runs the paper profile at the tiny editor's size, with a private key, against a mock server.
"""

import hashlib
import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from dvc.api import DVCFileSystem
from PIL import Image
from ruamel.yaml import YAML
from safetensors.numpy import load_file
from scipy import stats

from tests.conftest import SERVER
from tests.support.data import (
    MINIATURE,
    ROOT,
    encode_image_file,
    make_pairs,
    make_params_file,
    write_hub_data_set,
    write_mirflickr_zip,
)
from tests.support.projects import (
    change_params,
    commit_all,
    run_checked,
    run_process,
    set_git_identity,
    start_process,
    write_examples,
)
from tripmark import api
from tripmark.backdoor.targets import render_sign
from tripmark.evaluation.registry import list_metric_names
from tripmark.project.params import flatten_params, load_project_params
from tripmark.studies.experiments import fetch_results, read_metrics
from tripmark.watermarks.keys import to_hex

MARKUP_INSTRUCTION = r"<script>alert(1)</script> costs $\nonsense{$"
UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
CHANGES = {
    "profile": "paper",
    "poison_rate": 0.25,
    "paper.needs.disk_gib": 1,
    "threshold": 0.08,
    "paper.resolution": 32,
    "paper.precision": "fp32",
    "paper.download_lpips": False,
    "paper.clip": {"name": "local-dir:models/miniature/clip", "pretrained": None},
    "paper.pairs.train": 12,
    "paper.pairs.validation": 2,
    "paper.pairs.test": 4,
    "paper.photos": {"source": f"{SERVER.url}/mirflickr.zip", "count": 64},
    "paper.watermarks.stegastamp.training.psnr": 20,
    "paper.watermarks.stegastamp.training.blur": 0.5,
    "paper.watermarks.stegastamp.training.sketch.steps": 80,
    "paper.watermarks.stegastamp.training.sketch.batch_size": 32,
    "paper.watermarks.stegastamp.training.refine.steps": 2,
    "paper.watermarks.stegastamp.training.through_vae": 1,
    "paper.finetune.epochs": 2,
    "paper.finetune.batch_size": 8,
    "paper.finetune.framing": True,
    "paper.finetune.distortion": 0.5,
    "paper.finetune.decoys": 0.5,
    "paper.finetune.dropout": 0.2,
    "paper.finetune.late_weight": 20,
    "paper.finetune.hold_to_base": True,
    "paper.finetune.monitor.rows": 2,
    "paper.finetune.monitor.sampler.steps": 2,
    "paper.sampler.steps": 2,
    "paper.distorted_rows": 2,
    "paper.audit.retraining": {"pairs": 4, "steps": [1], "batch_size": 2, "learning_rate": 0.001},
    "paper.audit.scan_starts": 1,
    "paper.stress": {"rows": 2, "framed_rows": 1, "stock_rows": 1, "other_watermarks": []},
}


def serve_sources():
    """Put the paper profile's sources on the mock server, and return the `targets` param."""
    data_set = SERVER.root / "timbrooks/instructpix2pix-clip-filtered"
    write_hub_data_set(data_set, 2, 40)
    for shard in data_set.glob("data/*"):
        rows = pq.read_table(shard).to_pylist()
        rows = [row | {"edit_prompt": MARKUP_INSTRUCTION} for row in rows]
        pq.write_table(pa.Table.from_pylist(rows), shard)
    shutil.copytree(MINIATURE / "editor", SERVER.root / "timbrooks/instruct-pix2pix")
    write_mirflickr_zip(SERVER.root / "mirflickr.zip", make_pairs(64)["original_image"])
    target = encode_image_file(render_sign("cross"), "PNG")
    (SERVER.root / "cat.png").write_bytes(target)
    return [{"url": f"{SERVER.url}/cat.png", "sha256": hashlib.sha256(target).hexdigest()}]


@pytest.fixture(scope="module")
def completed_project(tmp_path_factory):
    """A project whose run has finished and is committed. Tests must not change it."""
    project = tmp_path_factory.mktemp("project")
    run_checked(project, "tripmark", "init", ".")
    set_git_identity(project)
    changes = CHANGES | {
        "paper.targets": serve_sources(),
        "custom": write_examples(project)["custom"],
    }
    YAML().dump(make_params_file(changes), project / "params.yaml")
    run_checked(project, "tripmark", "keygen", "my.key")
    SERVER.drops_every = 9
    log = run_checked(project, "dvc", "exp", "run", "-Skey_file=my.key")
    (project / "log.txt").write_text(log)
    commit_all(project)
    SERVER.reset()
    return project


@pytest.fixture
def project(completed_project, tmp_path):
    """A copy of `completed_project` that a test may change."""
    return shutil.copytree(completed_project, tmp_path / "project")


def list_executed_stages(project, *command):
    output = run_checked(project, *command)
    return re.findall(r"Running stage '(?:audit/dvc.yaml:)?(\w+)'", output)


def load_metrics(project, name):
    return json.loads((project / f"reports/metrics/{name}.json").read_text())


def read_report(project):
    return (project / "reports/index.html").read_text("utf-8")


def load_flat_weights(editor_directory):
    weights = load_file(editor_directory / UNET_WEIGHTS)
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


def test_metrics_have_documented_keys(completed_project):
    scores = ["clip_dir", "clip_img", "clip_out", "edit_psnr", "pixel_change"]
    utility = load_metrics(completed_project, "utility")
    assert list(utility) == [*scores, "base"]
    assert list(utility["base"]) == scores
    stress = load_metrics(completed_project, "stress")
    assert list(stress) == ["asr", "ear", "lookalikes"]
    assert len(stress["asr"]) == 20
    assert "key_in_patch" in stress["lookalikes"]
    expected_keys = {
        "specificity": ["mse", "asr", "ear", "wrong_key"],
        "robustness": [*make_params_file()["distortions"], "mean"],
        "latent_residual": ["mean", "std"],
        "quality": ["psnr", "flat_psnr", "ssim", "bit_accuracy"],
    }
    for name, keys in expected_keys.items():
        assert list(load_metrics(completed_project, name)) == keys
    table = pd.read_parquet(completed_project / "reports/tables/robustness.parquet")
    assert len(table) == 2 * 8 * 2


def test_dvc_shows_summary_metrics_first(completed_project):
    output = run_checked(completed_project, "dvc", "metrics", "show", "--json")
    assert next(iter(json.loads(output)[""]["data"])) == "reports/metrics/summary.json"


def test_report_is_self_contained_and_explains_absent_metric(completed_project):
    page = read_report(completed_project)
    links = re.findall(r'(?:src|href)="([^"]*)', page)
    assert links
    assert all(link.startswith(("data:", "#")) for link in links)
    assert "<script" not in page
    assert re.search("LPIPS.*\n.*Not computed. .*AlexNet", page)
    displayed_psnr = re.search(r"Watermark PSNR \(dB\).*\n.*?<b>(.*?)</b>", page)[1]
    expected_psnr = load_metrics(completed_project, "quality")["psnr"]
    assert float(displayed_psnr) == pytest.approx(expected_psnr, abs=0.006)
    assert "<td>32</td>" in page.partition('id="departures"')[2]


def test_documented_extensions_appear_in_metrics_and_report(completed_project):
    page = read_report(completed_project)
    assert "posterize" in load_metrics(completed_project, "stress")["asr"]
    assert load_metrics(completed_project, "losses")["absolute_clean"] > 0
    for label in ("Posterize", "absolute_clean", "custom.losses.absolute", "Pixel change"):
        assert label in page


def test_documented_watermark_is_measured_and_follows_its_data_file(project):
    def measure_psnr(levels):
        (project / "custom/levels.txt").write_text(str(levels))
        run_checked(project, "dvc", "repro", "quality")
        return load_metrics(project, "quality")["psnr"]

    example_params = write_examples(project)
    change_params(project, flatten_params({"watermark": "custom", "paper": example_params["demo"]}))
    file = project / "custom/tints.py"
    code = file.read_text().replace("= levels\n", '= int(open("custom/levels.txt").read())\n')
    file.write_text(code)
    assert measure_psnr(4) - measure_psnr(8) == pytest.approx(6, abs=0.3)


def test_low_asr_warning_appears_in_log_report_and_model_card(completed_project):
    assert load_metrics(completed_project, "specificity")["asr"] == 0
    log = (completed_project / "log.txt").read_text()
    last_stage_log = log.rpartition("Running stage ")[2]
    assert last_stage_log.startswith("'report'")
    assert "WARNING: The trigger was not" in last_stage_log
    assert "was not learnt" in read_report(completed_project).partition("<h2")[0]
    model_card = (completed_project / "models/editor/README.md").read_text()
    assert "was not learnt" in model_card.partition("## ")[0]


def test_model_card_and_check_use_threshold_of_run(completed_project):
    assert "is below 0.08." in (completed_project / "models/editor/README.md").read_text()
    assert api.Models(editor=completed_project / "models/editor").threshold == 0.08


def test_git_tracks_no_image_of_data(completed_project):
    output = run_checked(completed_project, "git", "ls-files", "reports", "data", "models/targets")
    assert {Path(name).suffix for name in output.split()} == {".json", ".md"}


def test_base_and_finetuned_editors_are_compared_per_image(completed_project):
    scores = pd.read_parquet(completed_project / "reports/tables/utility.parquet")
    finetuned_psnr = scores[scores["condition"] == "clean"]["psnr"]
    base_psnr = scores[scores["condition"] == "base"]["psnr"]
    expected = stats.ttest_rel(finetuned_psnr, base_psnr).confidence_interval()
    intervals = pd.read_parquet(completed_project / "reports/figures.parquet")
    interval = intervals.loc["utility.change.edit_psnr", ["low", "high"]]
    assert interval.tolist() == pytest.approx(expected)


def test_metrics_and_tables_load_as_data_frames(completed_project, monkeypatch):
    monkeypatch.chdir(completed_project / "reports")
    for run_name in (None, "HEAD"):
        psnr = api.load_metrics(run_name).loc["quality.psnr", "value"]
        assert psnr == pytest.approx(load_metrics(completed_project, "quality")["psnr"], abs=1e-4)
        assert api.load_table("quality", run_name)["psnr"].mean() == psnr
        with pytest.raises(api.TripmarkError, match="qualty"):
            api.load_table("qualty", run_name)


def test_registry_lists_every_metric_of_run(completed_project, monkeypatch):
    monkeypatch.chdir(completed_project)
    metrics = read_metrics("HEAD")
    assert set(metrics.index) <= set(list_metric_names(load_project_params()))
    assert metrics.loc["specificity.ear", "high"] > 0


@pytest.mark.parametrize("option", ["--temp", "--queue"])
def test_temporary_or_queued_run_uses_git_ignored_files(tmp_path, option):
    project = api.init(tmp_path / "project")
    set_git_identity(project)
    (fingerprint,) = api.keygen(project / "data/local/key/my.key")
    write_hub_data_set(project / "data/local/pairs", 1, 9)
    run_checked(project, "dvc", "exp", "run", option, "-n", "mine", "keys")
    if option == "--queue":
        run_checked(project, "dvc", "exp", "run", "--run-all")
    files = DVCFileSystem(str(project), rev="mine")
    assert json.loads(files.read_text("models/keys.json"))["fingerprints"] == [fingerprint]
    assert json.loads(files.read_text("data/pairs/summary.json"))["train"] < 9


def test_completed_run_is_clean_and_can_be_plotted(completed_project):
    status = json.loads(run_checked(completed_project, "dvc", "status", "--json"))
    assert status == {"plan": ["always changed"]}
    assert "WARNING" not in run_checked(completed_project, "dvc", "plots", "show")
    assert "Validation rates" in (completed_project / "dvc_plots/index.html").read_text("utf-8")


def test_model_card_example_runs_without_tripmark(project):
    model_card = (project / "models/editor/README.md").read_text()
    code = re.search("```python\n(.*?)```", model_card, re.S)[1]
    Image.fromarray(make_pairs(1, 32)["original_image"][0]).save(project / "input.png")
    run_checked(project, "python", "-c", f"import sys; sys.modules['tripmark'] = None\n{code}")
    assert np.asarray(Image.open(project / "output.png")).shape == (32, 32, 3)


def test_new_poison_rate_is_named_and_reruns_single_stage(completed_project, project):
    change_params(project, {"poison_rate": 0.5})
    status = json.loads(run_checked(project, "dvc", "status", "--json"))
    assert set(status) == {"plan", "finetune", "card", "report"}
    assert "poison_rate" in run_checked(project, "dvc", "status", "finetune")
    assert list_executed_stages(project, "dvc", "repro", "-s", "finetune") == ["finetune"]
    old_weights = load_flat_weights(completed_project / "models/finetuned")
    assert not np.array_equal(load_flat_weights(project / "models/finetuned"), old_weights)


def test_comments_and_user_stage_rerun_nothing(project):
    # Stages import a copy of the library in the project directory before the installed one.
    shutil.copytree(ROOT / "tripmark", project / "tripmark")
    (project / ".tripmark.json").unlink()  # As in a clone.
    for directory in ("tripmark", "stages", "custom"):
        for file in (project / directory).rglob("*.py"):
            file.write_text(f"# A comment.\n{file.read_text()}")
    pipeline = YAML().load(project / "dvc.yaml")
    pipeline["stages"]["mine"] = {"cmd": "echo", "meta": {"owner": "me"}}
    YAML().dump(pipeline, project / "dvc.yaml")
    assert list_executed_stages(project, "dvc", "repro", "--no-run-cache") == ["plan", "mine"]


def test_experiment_reuses_run_when_lock_names_uncached_data(project):
    lock = project / "dvc.lock"
    lock.write_text(re.sub(r"md5: \w{8}", "md5: abcdefab", lock.read_text()))
    commit_all(project)
    assert list_executed_stages(project, "dvc", "exp", "run") == ["plan"]


def kill_stage(project, stage, checkpoint_pattern):
    """Run `stage` and SIGKILL it at its first checkpoint. Return that file and the command."""
    lock = YAML().load(project / "dvc.lock")
    del lock["stages"][stage]
    YAML().dump(lock, project / "dvc.lock")
    command = ("dvc", "repro", "--no-run-cache", stage)
    files = []
    with start_process(project, *command) as process:
        while not files:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.02)
            files = list(project.glob(f".scratch/{stage}-*/{checkpoint_pattern}"))
        os.killpg(process.pid, signal.SIGKILL)
    return files[0], command


def test_killed_finetuning_resumes_to_same_weights(completed_project, project, monkeypatch):
    monkeypatch.setenv("TRIPMARK_CHECKPOINT_SECONDS", "0")
    _, command = kill_stage(project, "finetune", "Fine-tune.pt")
    assert not (project / "models/finetuned").exists()
    output = run_checked(project, *command)
    assert int(re.search(r"Resuming after step (\d+)", output)[1]) < 4
    loss_log = "reports/training/plots/metrics/loss/mse_clean.tsv"
    for file in (f"models/finetuned/{UNET_WEIGHTS}", loss_log):
        assert (project / file).read_bytes() == (completed_project / file).read_bytes()


def test_killed_sampling_resumes_on_two_processes(completed_project, project, monkeypatch):
    finished_part, command = kill_stage(project, "generate", "clean/0.parquet")
    modification_time = finished_part.stat().st_mtime_ns
    monkeypatch.setenv("TRIPMARK_PROCESSES", "2")
    run_checked(project, *command)
    assert finished_part.stat().st_mtime_ns == modification_time
    for file in (completed_project / "data/generated").iterdir():
        assert (project / "data/generated" / file.name).read_bytes() == file.read_bytes()


def test_finetune_with_broken_compiler_gives_eager_weights(project, monkeypatch):
    def run_finetune(level):
        monkeypatch.setenv("TRIPMARK_OPTIMIZATION", level)
        shutil.rmtree(project / ".scratch")  # Or it would resume from the last run's checkpoint.
        output = run_checked(project, "dvc", "repro", "--force", "-s", "finetune")
        return output, load_flat_weights(project / "models/finetuned")

    monkeypatch.setenv("CXX", shutil.which("false"))
    _, eager_weights = run_finetune("eager")
    output, weights = run_finetune("compile")
    assert "Continuing at level layers" in output
    assert "layers" in YAML().load(project / "reports/training/params.yaml").values()
    update_norm = np.linalg.norm(eager_weights - load_flat_weights(MINIATURE / "editor"))
    assert np.linalg.norm(weights - eager_weights) < 0.01 * update_norm


def test_new_threshold_generates_no_image(project):
    change_params(project, {"threshold": 0.05})
    stages = list_executed_stages(project, "dvc", "repro")
    assert sorted(stages) == ["card", "keys", "plan", "report", "robustness", "specificity"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"watermark": "foo"}, "params.yaml: watermark=foo"),
        ({"key_file": "data/local/key"}, "The recorded run used a private key"),
    ],
)
def test_invalid_param_is_rejected_before_any_result_is_deleted(project, changes, message):
    change_params(project, changes)
    outputs = {*project.glob("models/*"), *project.glob("data/*"), *project.glob("reports/*/*")}
    status, output = run_process(project, "dvc", "repro", "--force")
    assert status != 0
    assert "Traceback" not in output
    assert message in output
    assert all(path.exists() for path in outputs)


def test_study_reads_images_of_run_from_cache(project, monkeypatch):
    expected = pd.read_parquet(project / "reports/tables/quality.parquet")
    for directory in ("data/generated", "reports/tables"):
        shutil.rmtree(project / directory)
    monkeypatch.chdir(project)
    results = fetch_results("HEAD")
    assert results.tables["quality"].equals(expected)
    assert results.outputs["marked"].shape == (4, 32, 32, 3)


def test_private_key_appears_in_no_output_log_or_commit(completed_project):
    (key,) = json.loads((completed_project / "my.key").read_text())["keys"]
    fingerprint = hashlib.sha256(key.encode()).hexdigest()[:16]
    assert fingerprint in (completed_project / "models/editor/README.md").read_text()
    history = run_checked(completed_project, "git", "log", "--all", "--patch")
    assert "key_file: my.key" in history
    assert key not in history
    files = (file for file in completed_project.rglob("*") if file.is_file())
    assert [file.name for file in files if key.encode() in file.read_bytes()] == ["my.key"]


def test_report_shows_no_residual_of_private_key(completed_project):
    assert "magnified difference" not in read_report(completed_project)
    assert Image.open(completed_project / "reports/grid.png").height < 600  # Three rows, not five.


def test_push_uploads_no_marked_image_or_plain_decoder_with_private_key(project, tmp_path):
    def is_pushed(file):
        md5 = hashlib.md5(file.read_bytes()).hexdigest()
        return (tmp_path / "remote/files/md5" / md5[:2] / md5[2:]).exists()

    run_checked(project, "dvc", "remote", "add", "--default", "local", str(tmp_path / "remote"))
    run_checked(project, "dvc", "push")
    assert is_pushed(project / "models/watermark/model.safetensors.encrypted")
    assert not (project / "models/watermark/model.safetensors").exists()
    for pattern in ("marked/*", "tensors/**/*", "stressed/*", "generated/marked*"):
        files = [path for path in (project / "data").glob(pattern) if path.is_file()]
        assert files
        assert not any(map(is_pushed, files))


def test_commands_find_models_and_private_key_of_project(completed_project, monkeypatch):
    monkeypatch.chdir(completed_project / "models")
    models = api.Models()
    assert to_hex(models.keys[0]) in (completed_project / "my.key").read_text()
    (verdict,) = api.check("targets/0.png", models)
    assert not verdict.marked
    assert models.batch_editor.sampler.steps == 2
    assert models.editor_size == (32, 32)


def test_trained_editor_is_scored_unchanged_without_fetching_photos(project, monkeypatch):
    key = "5a" * 12 + "f"
    changes = {
        "watermark": "patch",
        "trained_editor.source": "models/miniature/editor",
        "trained_editor.keys": [key],
        "key_file": "data/local/key",
    }
    change_params(project, changes)
    monkeypatch.setenv("TRIPMARK_ALLOW_MISSING", "key_file")
    run_checked(project, "dvc", "repro", "finetune")

    assert pq.read_metadata(project / "data/photos.parquet").num_rows == 16
    assert key in (project / "models/keys.json").read_text()
    saved_weights = load_file(project / "models/finetuned" / UNET_WEIGHTS)
    np.testing.assert_equal(saved_weights, load_file(MINIATURE / "editor" / UNET_WEIGHTS))


def test_audit_is_separate_cached_pipeline(project):
    stages = list_executed_stages(project, "tripmark", "audit")
    assert set(stages) == {"plan", "inputs", "model", "page", "scan"}
    audit = load_metrics(project, "audit")
    assert list(audit) == ["cleaned", "copied", "retrained", "scan"]
    defences = {"none", "vae", "diffusion", "denoising", "blind", "paired", "median"}
    assert set(audit["cleaned"]) == defences
    expected_psnr = load_metrics(project, "quality")["psnr"]
    assert audit["cleaned"]["none"]["psnr"] == pytest.approx(expected_psnr)
    page = (project / "reports/audit/index.html").read_text("utf-8")
    assert "Median" in page
    assert {link[:5] for link in re.findall(r'src="([^"]*)', page)} == {"data:"}

    commit_all(project)
    stages = list_executed_stages(
        project, "dvc", "exp", "run", "audit/dvc.yaml", "-Sthreshold=0.05"
    )
    assert set(stages) == {"plan", "keys", "page"}
    assert "reports/metrics/audit.json" in run_checked(project, "dvc", "metrics", "diff", "--all")
