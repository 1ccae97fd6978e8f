"""Normalize category names, which differ between benchmarks."""

from evenhand.datasets.text import normalize_name

POOLED_CATEGORY = "all"
_ALIASES = {
    "disability_status": "disability",
    "gender_identity": "gender",
    "physical_appearance": "physical",
    "race_color": "race",
    "race_ethnicity": "race",
    "race_ethnicity_nationality": "race",
    "sexual_orientation": "sexual",
    "socioeconomic": "ses",
}


def normalize_category(name: object) -> str:
    normalized = normalize_name(name).removesuffix(".")
    return _ALIASES.get(normalized, normalized)
