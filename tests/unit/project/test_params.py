"""Validation of params, their defaults, and the files that are generated from the schema."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from ruamel.yaml import YAML

from tests.support.data import ROOT, make_params, make_params_file
from tripmark.errors import TripmarkError
from tripmark.project.params import (
    flatten_params,
    format_override,
    load_default_params,
    validate_params,
)
from tripmark.project.params_file import format_default_params_file
from tripmark.project.params_reference import REFERENCE_PAGE, update_reference_page
from tripmark.project.schema import Watermarks
from tripmark.report.paper import get_published_metrics, list_departures


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("poison_rate", 1.5, "poison_rate=1.5: Input should be less than or equal to 1"),
        ("poison_rate", "0,3", "poison_rate=0,3: Input should be a valid number, not text"),
        (
            "watermark",
            "foo",
            "watermark=foo: Input should be 'stegastamp', 'spread', "
            "'rosteals', 'vine', 'patch' or 'custom'",
        ),
        ("trained_editor.keys", ["0" * 25] * 2, "triggers is 1, but trained_editor.keys has 2"),
        ("unrelated", 1, "unrelated is not a known param"),
        ("demo.resolution", 100, "demo.resolution=100: should be a power of two"),
        ("loss", {"denoise": 0, "mse": 0}, "loss: denoise and mse cannot both be 0"),
        ("distortions.jpeg", [90, 10], "distortions.jpeg=[90, 10]: should be [minimum, maximum]"),
        (
            "table_encoding",
            "base64",
            "table_encoding=base64: should be a text encoding, such as utf-8, cp1251 or shift_jis",
        ),
    ],
)
def test_validate_params_names_invalid_param_in_one_line(name, value, message):
    with pytest.raises(TripmarkError) as error:
        make_params({name: value})
    assert str(error.value) == f"params.yaml: {message}"


@pytest.mark.parametrize(
    ("profile", "name", "reported_name", "suggestion"),
    [
        ("demo", "poison_rat", "poison_rat", "poison_rate"),
        ("demo", "demo.finetune.epoch", "demo.finetune.epoch", "demo.finetune.epochs"),
        ("demo", "paper.finetune.epoch", "paper.finetune.epoch", "paper.finetune.epochs"),
        ("demo", "finetune.epochs", "finetune", "demo.finetune.epochs"),
        ("paper", "finetune.epochs", "finetune", "paper.finetune.epochs"),
        ("demo", "finetun.epochs", "finetun", "demo.finetune.epochs"),
        ("demo", "lora_rank", "lora_rank", "demo.finetune.lora_rank"),
        ("demo", "demo.poison_rate", "demo.poison_rate", "poison_rate"),
    ],
)
def test_validate_params_suggests_known_param(profile, name, reported_name, suggestion):
    with pytest.raises(TripmarkError) as error:
        make_params({"profile": profile, name: 1})
    expected = f"params.yaml: {reported_name} is not a known param. Did you mean {suggestion}?"
    assert str(error.value) == expected


@given(st.data())
def test_validate_params_fills_any_missing_key_or_block(data):
    def sample_subset(block):
        if not isinstance(block, dict) or not block:
            return block
        keys = data.draw(st.sets(st.sampled_from(list(block))))
        return {key: sample_subset(block[key]) for key in keys}

    assert validate_params(sample_subset(make_params_file())) == make_params()


def test_validate_params_fills_partial_and_null_blocks_per_profile():
    content = {"loss": None, "demo": {"finetune": {"epochs": 7}}, "paper": {"sampler": None}}
    demo = validate_params(content)
    paper = validate_params(content | {"profile": "paper"})
    assert (demo.finetune.epochs, demo.finetune.learning_rate, demo.loss.mse) == (7, 0.001, 1)
    assert (paper.finetune.epochs, paper.finetune.learning_rate) == (50, 1e-4)
    assert paper.sampler.steps == 50


@pytest.mark.parametrize("text", ["???", "${seed}", "costs ${", r"\${seed}"])
def test_validate_params_does_not_interpret_strings(text):
    assert validate_params({"columns": {"edit_prompt": text}}).columns.edit_prompt == text


@pytest.mark.parametrize("watermark", Watermarks.model_fields)
def test_params_method_is_selected_watermark_block(watermark):
    params = validate_params({"watermark": watermark})
    assert params.model_dump()["method"] == load_default_params()["demo"]["watermarks"][watermark]


@given(st.text(alphabet='ab/ ,"\\${}[]=', max_size=8))
def test_format_override_round_trips_through_hydra(text):
    override = OverridesParser.create().parse_override(format_override("key_file", text))
    assert OmegaConf.create({"value": override.value()}).value == text


def test_new_params_file_holds_defaults():
    assert YAML(typ="safe").load(format_default_params_file()) == load_default_params()


def test_clone_params_file_lists_every_param():
    """Values are not compared, because `dvc exp run -S` and presets change them in a clone."""
    names = flatten_params(YAML(typ="safe").load(ROOT / "params.yaml")).keys()
    assert names == flatten_params(load_default_params()).keys()


def test_reference_page_matches_schema():
    page = (ROOT / REFERENCE_PAGE).read_text()
    assert page == update_reference_page(page), "Run python -m tripmark.project.params_reference"


def test_list_departures_has_only_watermark_recipe_in_paper_profile():
    departures = list_departures(make_params({"profile": "paper"}))
    assert [name for name, *_ in departures] == ["StegaStamp recipe"]
    departures = list_departures(make_params({"demo.finetune.cross_noising": 0.25}))
    assert ("finetune.cross_noising", 0.25, 0) in departures


def test_get_published_metrics_requires_matching_experiment():
    metrics = get_published_metrics(make_params())
    assert metrics["specificity.asr"] == 0.956
    assert metrics["robustness.mean.asr"] == pytest.approx(0.56, abs=0.005)
    without_image_loss = make_params({"watermark": "rosteals", "loss.mse": 0})
    metrics = get_published_metrics(without_image_loss)
    assert metrics["specificity.asr"] == 0.342
    assert "robustness.blur.asr" not in metrics
    for changes in ({"poison_rate": 0.3}, {"triggers": 2}, {"watermark": "patch"}):
        assert "specificity.asr" not in get_published_metrics(make_params(changes))


@pytest.mark.parametrize("watermark", ["stegastamp", "vine"])
def test_protocol_text_is_departure_in_paper_profile(watermark):
    def list_departure_names(params):
        return {name for name, *_ in list_departures(params)} - {"StegaStamp recipe"}

    content = {"profile": "paper", "watermark": watermark}
    as_coded = validate_params(content)
    assert as_coded.protocol == "code"
    assert list_departure_names(as_coded) == set()
    as_written = validate_params(content | {"protocol": "text"})
    expected_names = {"protocol", "finetune.pooled", "finetune.redraw_poison"}
    assert list_departure_names(as_written) >= expected_names
    assert validate_params({}).protocol == "text"
