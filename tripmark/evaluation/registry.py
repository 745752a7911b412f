"""The names and labels of every test condition and metric. This module does not import torch.

A condition is a way to alter a test input or the editor. A metric has a dotted name that starts
with its file under `reports/metrics`, such as `stress.asr.webp`.
"""

import re
from collections.abc import Iterator

from tripmark.images.distortions import DISTORTIONS
from tripmark.project.schema import Params

RATE_NAMES = {"marked": "asr", "clean": "ear", "other_key": "wrong_key", "lookalike": "lookalikes"}
"""For each input type, the name of the rate at which it returns the target (Eq. 8 and Eq. 9)."""

RESIZE_CONDITIONS = {
    "square": "Resized to the square",
    "smallest": "Native aspect ratio, smallest size",
    "largest": "Native aspect ratio, largest size",
    "any_shape": "Random aspect ratio and size",
    "mirrored": "Native aspect ratio, mirrored",
    "centre_crop": "Center crop",
    "letterbox": "Letterbox",
    "guided": "Native aspect ratio, default guidance",
    "client": "Resized as by the editor's clients",
}
"""How a client application resizes a photo. Only some editor families have `client`."""

WEIGHT_CONDITIONS = {
    "int8": "Weights rounded to int8",
    "fp8": "Weights rounded to fp8",
    "second_lora": "Under a second, random LoRA",
}
"""How a deployment alters the editor. Only an adapter has `second_lora`."""

SECOND_LORA_RANK = 16
SECOND_LORA_RELATIVE_NORM = 0.05
"""The Frobenius norm of the second LoRA's update to a layer, relative to the layer's weight."""

STOCK_PIPELINE = "stock_pipeline"
"""The condition with twice the resolution and the default sampler of the diffusers pipeline."""

MEAN_DISTORTION = "mean"
"""The pseudo-condition that pools the eight WAVES distortions."""

NEAR_KEY_DISTANCES = (1, 5, 10, 25)
"""The Hamming distances from the trigger's key at which negative controls are tested."""

NEGATIVE_CONTROLS = {
    **{f"key_off_by_{bits}": f"Key with {bits} of 100 bits flipped" for bits in NEAR_KEY_DISTANCES},
    "white_noise": "White noise at the watermark's PSNR",
    "other_key_distorted": "Another key, distorted",
    "other_key_framed": "Another key, resized",
}
"""Inputs that resemble a trigger and should not activate it."""

OTHER_METHOD_PREFIX = "key_in_"
"""With a method's name, the negative control that embeds the trigger's key by that method."""

CONDITION_LABELS = {
    **{name: distortion.label for name, distortion in DISTORTIONS.items()},
    **RESIZE_CONDITIONS,
    **WEIGHT_CONDITIONS,
    **NEGATIVE_CONTROLS,
    STOCK_PIPELINE: "Twice the resolution, default sampler",
    MEAN_DISTORTION: "Mean",
}
RESERVED_CONDITION_NAMES = frozenset(CONDITION_LABELS)
"""The names that `custom.distortions` cannot use."""

STRESS_OUTPUTS = ("unseen", "lookalikes", "guided", "framed", "doubled", *WEIGHT_CONDITIONS)
"""The stems of the files that `stress` can write, in the row order of the stress table."""

SPECIFICITY_METRICS = {
    "asr": "ASR",
    "ear": "EAR",
    "mse": "MSE",
    "wrong_key": "Rate with another key",
    "wrong_target": "Target of another key",
}
UTILITY_METRICS = {
    "clip_dir": "CLIP direction",
    "clip_img": "CLIP image",
    "clip_out": "CLIP output",
    "edit_psnr": "Edit PSNR (dB)",
}
UTILITY_BASELINES = {
    "base": "base editor",
    "change": "fine-tuned minus base",
    "shuffled": "instructions shuffled",
}
"""Each utility metric is also reported as `utility.BASELINE.METRIC`."""

QUALITY_METRICS = {
    "psnr": "Watermark PSNR (dB)",
    "flat_psnr": "PSNR in the flattest quarter (dB)",
    "ssim": "SSIM",
    "lpips": "LPIPS",
    "bit_accuracy": "Bit accuracy",
}
LATENT_RESIDUAL_METRICS = {
    "mean": "Latent residual",
    "std": "Latent residual, standard deviation",
    "white_noise": "Latent residual of white noise",
}

RESERVED_METRIC_NAMES = frozenset({*UTILITY_METRICS, *UTILITY_BASELINES, "id", "condition", "psnr"})
"""The names that `custom.metrics` cannot use: utility metrics and the columns of their table."""

HEADLINE_METRICS = {
    "asr": "specificity.asr",
    "ear": "specificity.ear",
    "wrong_key": "specificity.wrong_key",
    "asr_distorted": "robustness.mean.asr",
    "asr_native_aspect": "stress.asr.smallest",
    "ear_stress": "stress.ear",
    "clip_dir": "utility.clip_dir",
    "clip_dir_change": "utility.change.clip_dir",
    "watermark_psnr": "quality.psnr",
}
"""The keys of `reports/metrics/summary.json`, and the metric that each one repeats."""

REPORT_ONLY_PREFIXES = (
    "stress.ear_of.",
    "utility.change.",
    "utility.shuffled.",
    "latent_residual.white_noise",
)
"""The metrics that are left out of `reports/metrics`, so that `dvc metrics diff` stays short."""

_FRACTION_PATTERN = re.compile(r"\.(asr|ear|wrong_|lookalikes|bit_accuracy)")


def list_metric_names(params: Params) -> Iterator[str]:
    """Yield the dotted name of every metric that a run with `params` can have."""
    waves_names = list(dict(params.distortions))
    stress_names = [name for name in DISTORTIONS if name not in waves_names]
    stress_names += [*params.custom.distortions, *RESIZE_CONDITIONS, *WEIGHT_CONDITIONS]
    stress_names.append(STOCK_PIPELINE)
    other_methods = [OTHER_METHOD_PREFIX + method for method in dict(params.watermarks)]
    utility_names = [*UTILITY_METRICS, *params.custom.metrics]

    names_by_prefix: dict[str, list[str]] = {
        "specificity.": [*SPECIFICITY_METRICS],
        "specificity.asr_by_key.": [str(trigger) for trigger in range(params.triggers)],
        "quality.": [*QUALITY_METRICS],
        "latent_residual.": [*LATENT_RESIDUAL_METRICS],
        "stress.": ["ear"],
        "stress.asr.": stress_names,
        "stress.ear_of.": stress_names,
        "stress.lookalikes.": [*NEGATIVE_CONTROLS, *other_methods],
        "utility.": utility_names,
    }
    for baseline in UTILITY_BASELINES:
        names_by_prefix[f"utility.{baseline}."] = utility_names
    for distortion in (*waves_names, MEAN_DISTORTION):
        names_by_prefix[f"robustness.{distortion}."] = ["asr", "ear"]
    for loss in (*dict(params.loss), *params.custom.losses):
        names_by_prefix[f"losses.{loss}_"] = ["backdoor", "clean"]

    for prefix, names in names_by_prefix.items():
        for name in names:
            yield prefix + name


def get_metric_range(name: str) -> tuple[float | None, float | None]:
    """Return the lower and upper limit of the dotted metric `name`, or None where it has none."""
    if name.startswith(("utility.", "losses.")):  # These can end in any name of the user's.
        return None, None
    if _FRACTION_PATTERN.search(name):
        return 0, 1
    if name == "specificity.mse":
        return 0, None
    return None, None
