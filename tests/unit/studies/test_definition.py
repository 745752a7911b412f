from operator import attrgetter

import pytest

from tests.support.data import ROOT, make_params, make_params_file
from tests.support.studies import list_runs, make_study
from tripmark.errors import TripmarkError
from tripmark.project.presets import load_preset
from tripmark.studies.definition import (
    BUILT_IN_DIRECTORY,
    Chart,
    check_names,
    load_studies,
    parse_overrides,
    plan_runs,
)


@pytest.fixture(autouse=True)
def project_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.mark.parametrize("name", sorted(file.stem for file in BUILT_IN_DIRECTORY.iterdir()))
def test_check_names_accepts_built_in_study(name):
    for study in load_studies(name).values():
        runs = list_runs(study)
        check_names(study, runs)
        assert len({repr(run.params) for run in runs}) == len(study.runs)


@pytest.mark.parametrize(
    "change",
    [
        {"tables": {"T": ["specificity.ars"]}},
        {"tables": {"T": ["audit.scan"]}},
        {"chart": Chart(x="poison_rat", y=["specificity.asr"])},
    ],
)
def test_check_names_rejects_unknown_metric(change):
    study = make_study("triggers", **change)
    with pytest.raises(TripmarkError, match="which is not a metric"):
        check_names(study, list_runs(study))


@pytest.mark.parametrize("profile", ["demo", "paper"])
def test_paper_studies_run_without_cross_noising(profile):
    workspace_params = make_params_file({"profile": profile})
    plans = {
        name: list(plan_runs(study, workspace_params, 3))
        for name, study in load_studies("paper").items()
    }
    run_counts = {name: len(runs) / 3 for name, runs in plans.items()}
    assert run_counts == {"watermarks": 3, "losses": 6, "poison-rate": 10, "triggers": 3}
    all_runs = [run for runs in plans.values() for run in runs]
    assert {run.params.finetune.cross_noising for run in all_runs} == {0}
    assert {run.params.seed for run in all_runs} == {0, 1, 2}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"poison_rate": 2}, "poison_rate=2"),
        ({"preset": "hard"}, "There is no preset hard"),
        ({"preset": ["faint", "hardened"]}, "set the same params"),
        ({"finetun.epochs": 2}, "finetun is not a known param"),
    ],
)
def test_plan_runs_rejects_invalid_override(overrides, message):
    with pytest.raises(TripmarkError, match=message):
        list_runs(make_study("triggers", set=overrides))


def test_load_studies_lists_built_in_names_for_unknown_name():
    with pytest.raises(TripmarkError, match="hardened, losses, paper, poison-rate"):
        load_studies("loss")


@pytest.mark.parametrize("profile", ["demo", "paper"])
@pytest.mark.parametrize("name", ["hardened", "faint"])
def test_preset_study_trains_with_preset_params(name, profile):
    (run,) = list_runs(make_study(name), overrides=parse_overrides([f"profile={profile}"]))
    expected = make_params({"profile": profile} | load_preset(name, profile))
    assert run.params.profile == profile
    assert run.params.finetune.hold_to_base
    for param_name in ("method", "poison_rate", "pairs.train", "finetune.epochs"):
        assert attrgetter(param_name)(run.params) == attrgetter(param_name)(expected)


def test_plan_runs_combines_list_of_presets():
    (run,) = list_runs(make_study("triggers", runs={"Both": {"preset": ["klein", "hardened"]}}))
    assert run.preset == "klein hardened"
    assert run.params.editor.source.endswith("klein")
    assert run.params.finetune.framing


def test_later_override_wins_regardless_of_profile_prefix():
    runs = {"a": {"preset": "hardened", "finetune.learning_rate": 0.5, "demo.finetune.decoys": 0.1}}
    overrides = parse_overrides(["finetune.epochs=2", "seed=5"])
    first, second = list_runs(make_study("triggers", runs=runs), 2, overrides)
    settings = first.params.finetune
    assert (settings.learning_rate, settings.decoys, settings.epochs) == (0.5, 0.1, 2)
    assert (settings.optimizer, settings.cross_noising) == ("muon", 0)
    assert (first.params.seed, second.params.seed) == (5, 6)


@pytest.mark.parametrize("text", ["profile", "poison_rate=[1"])
def test_parse_overrides_rejects_malformed_text(text):
    with pytest.raises(TripmarkError, match="should be NAME=VALUE"):
        parse_overrides([text])
