"""The weights that each stage holds at once, at the sizes of klein 4B on the meta device."""

import pytest

from tests.support.data import ROOT
from tests.support.klein_stages import STAGE_NAMES, run_klein_stages
from tests.support.resident_weights import (
    count_full_size_parameters,
    load_klein_params,
    measure_peak_weights,
)
from tripmark.editors.families import load_editor
from tripmark.project.environment import GIB

# As FLUX.2 klein 4B is published: the transformer and the text encoder in bf16, the VAE in fp32.
ONE_COPY_GIB = {"network": 7.22, "text_encoder": 7.49, "vae": 0.31}
EDITOR_COMPONENTS = {
    "watermark": {"vae"},
    "precompute": {"vae", "text_encoder"},
    "finetune": set(ONE_COPY_GIB),
    "generate": set(ONE_COPY_GIB),
    "stress": set(ONE_COPY_GIB),
    "latent_residual": {"vae"},
    "card": set(ONE_COPY_GIB),
    "audit.inputs": set(ONE_COPY_GIB),
    "audit.model": set(ONE_COPY_GIB),
    "audit.scan": set(ONE_COPY_GIB),
}


@pytest.fixture(scope="module")
def run():
    return run_klein_stages()


@pytest.fixture(scope="module")
def budget_gib():
    return load_klein_params("paper").needs.gpu_gib


def test_stage_list_covers_every_stage_module():
    stages_directory = ROOT / "stages"
    module_names = {
        ".".join(path.relative_to(stages_directory).with_suffix("").parts)
        for path in stages_directory.rglob("[a-z]*.py")
    }
    assert module_names - {"plan"} == set(STAGE_NAMES)


def test_meta_models_have_sizes_of_klein_4b():
    counts = count_full_size_parameters()
    bytes_per_parameter = {"network": 2, "text_encoder": 2, "vae": 4}
    actual_gib = {name: counts[name] * size / GIB for name, size in bytes_per_parameter.items()}
    assert actual_gib == pytest.approx(ONE_COPY_GIB, abs=0.01)


@pytest.mark.parametrize("stage_name", STAGE_NAMES)
def test_stage_weights_fit_klein_preset_budget(run, budget_gib, stage_name):
    assert run.peak_gib[stage_name].total() <= budget_gib


@pytest.mark.parametrize("stage_name", STAGE_NAMES)
def test_stage_holds_one_copy_of_each_used_component(run, stage_name):
    peak_gib = run.peak_gib[stage_name]
    actual_gib = {name: gib for name, gib in peak_gib.items() if name in ONE_COPY_GIB}
    expected_gib = {name: ONE_COPY_GIB[name] for name in EDITOR_COMPONENTS.get(stage_name, ())}
    assert actual_gib == pytest.approx(expected_gib, abs=0.01)


def test_two_resident_editors_exceed_budget(run, budget_gib):
    source = run.project_directory / run.params.editor.source
    with measure_peak_weights() as peak_gib:
        editors = [load_editor(source), load_editor(source)]
        del editors
    assert peak_gib.total() == pytest.approx(2 * sum(ONE_COPY_GIB.values()), abs=0.05)
    assert peak_gib.total() > budget_gib
