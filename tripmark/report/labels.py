"""Display text for metrics, conditions and numbers. Built-in labels come from the registry."""

from tripmark.evaluation import registry

LABELS = {
    **registry.CONDITION_LABELS,
    **registry.SPECIFICITY_METRICS,
    **registry.UTILITY_METRICS,
    **registry.QUALITY_METRICS,
}


def get_label(name: str) -> str:
    """Return the label of a dotted metric name, or of one of its components.

    A name that the registry lacks, such as a custom one, is capitalized.
    """
    match name.split("."):
        case ["latent_residual", metric] if metric in registry.LATENT_RESIDUAL_METRICS:
            return registry.LATENT_RESIDUAL_METRICS[metric]
        case ["robustness", registry.MEAN_DISTORTION, rate]:
            return f"{get_label(rate)}, distorted"
        case ["robustness", distortion, rate]:
            return f"{get_label(distortion)} {get_label(rate)}"
        case ["stress", "ear"]:
            return "EAR, all stress tests"
        case ["stress", "ear_of", condition]:
            return f"EAR: {get_label(condition)}"
        case ["utility", baseline, metric] if baseline in registry.UTILITY_BASELINES:
            return f"{get_label(metric)}, {registry.UTILITY_BASELINES[baseline]}"
        case ["specificity", "asr_by_key", trigger]:
            return f"ASR of key {trigger}"
        case [_, *_, last_component]:
            return get_label(last_component)
    if name.startswith(registry.OTHER_METHOD_PREFIX):
        return f"Same key in a {name.removeprefix(registry.OTHER_METHOD_PREFIX)} watermark"
    return LABELS.get(name, name.replace("_", " ").capitalize())


def format_number(value: float | None) -> str:
    """Format `value` with three decimals, or with two from 10 on. None becomes "n/a"."""
    if value is None:
        return "n/a"
    decimal_count = 2 if abs(value) >= 10 else 3
    return f"{value:.{decimal_count}f}"
