"""Migration of saved results from version 1 of the format, which bbstan 0.2 wrote, to the current schema.

Version 1 stored each object as its class name and its fields. The names here are those in the files, and do not
follow the code: never rename them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bbstan.results.diagnostics import Diagnostic, Severity

_KINDS = {
    "Draws": "draws",
    "NutsDraws": "nuts",
    "JackknifeDraws": "jackknife",
    "BootstrapDraws": "bootstrap",
    "StatisticDraws": "statistic",
    "BaggedDraws": "bagged",
    "GaussianDraws": "gaussian",
    "MarginalGaussianDraws": "marginal_gaussian",
    "VariationalDraws": "variational",
    "MultimodalDraws": "multimodal",
    "MarginalMultimodalDraws": "marginal_multimodal",
    "Comparison": "comparison",
}

_RENAMED_KEYS = {
    "draws": {"stan_columns": "columns", "values": "draws", "record": "model"},
    "nuts": {"statistics": "sampler_statistics"},
    "jackknife": {
        "statistics": "sampler_statistics",
        "units": "unit_count",
        "weighted": "description",
        "immobile": "high_leverage_columns",
        "why_not_groups": "limitations",
    },
    "bootstrap": {
        "scheme": "weights",
        "weighted": "description",
        "immobile": "suppressed_intervals",
        "measures": "metrics",
        "remarks": "diagnostics",
    },
    "statistic": {"scheme": "weights", "observations": "observation_count"},
    "bagged": {"scheme": "weights", "weighted": "diagnostics"},
    "marginal_gaussian": {"integrated": "description"},
    "multimodal": {"weighted": "importance_sample", "checks": "metrics"},
    "marginal_multimodal": {
        "weighted": "importance_sample",
        "checks": "metrics",
        "integrated": "description",
    },
}
"""For each kind, the fields whose key differs in the current schema. Those of "draws" apply to every kind."""

_RENAMED_PART_KEYS = {
    "ModelRecord": {"text": "program"},
    "RandomWeights": {"kind": "distribution"},
    "GivenWeights": {},
    "Design": {"expanded": "expanded_units"},
    "Units": {},
    "Gaussian": {},
    "Basins": {},
    "Mode": {},
    "Proposal": {"by_mode": "mode_proposals"},
    "ModeProposal": {"single": "single_component", "initial": "initial_components"},
    "Mixture": {},
    "StudentT": {"centre": "location"},
    "WeightedPoints": {},
}


def migrate_encoding(value: Any) -> Any:
    """Translate version 1's JSON to the current encoding, with the current key for each field."""
    match value:
        case list():
            return [migrate_encoding(item) for item in value]
        case {"float": text}:
            return {"$float": text}
        case {"tuple": items}:
            return {"$tuple": migrate_encoding(items)}
        case {"mapping": pairs}:
            return {"$pairs": migrate_encoding(pairs)}
        case {"array": number}:
            return {"$array": f"{number}.npy"}
        case {"objects": items, "shape": shape}:
            return {"$objects": migrate_encoding(items), "shape": shape}
        case {"columns": columns, "index": levels}:
            return {"$table": migrate_encoding(columns), "index": migrate_encoding(levels)}
        case {"class": name, "fields": fields} if name in _KINDS:
            keys = _RENAMED_KEYS["draws"] | _RENAMED_KEYS.get(_KINDS[name], {})
            return {"kind": _KINDS[name]} | _migrate_fields(fields, keys)
        case {"class": name, "fields": fields}:
            return _migrate_fields(fields, _RENAMED_PART_KEYS[name])
        case dict():
            raise ValueError(f"it holds a value of unknown type, with keys {list(value)}")
    return value


def _migrate_fields(fields: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {keys.get(name, name): migrate_encoding(value) for name, value in fields.items()}


def migrate_result(record: dict[str, Any]) -> dict[str, Any]:
    """Convert the values of a decoded record whose type differs in the current schema."""
    if record["kind"] != "comparison":
        record["model"] |= {"complete_rows": None, "label_columns": _recover_label_columns(record)}
    match record["kind"]:
        case "jackknife":
            _migrate_jackknife(record)
        case "comparison":
            record["fits"] = {method: migrate_result(fit) for method, fit in record["fits"].items()}
            _migrate_comparison(record)
        case "bootstrap" | "bagged":
            record["diagnostics"] = [migrate_sentence(text) for text in record["diagnostics"]]
        case "multimodal" | "marginal_multimodal":
            reason = record.pop("reason")
            record["failure"] = (
                migrate_sentence(reason, "multimodal.failure", Severity.ERROR) if reason else None
            )
    return record


def _recover_label_columns(record: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not store a column that `cluster` or `strata` named, but the design has equivalent codes."""
    design = record.get("weights", {}).get("design")
    if design is None:
        return {}
    clusters, strata = design["clusters"], design["strata"]
    codes = {"strata": strata if clusters is None else strata[clusters], "cluster": clusters}
    names = {option: record["settings"].get(option) for option in codes}
    return {name: codes[option] for option, name in names.items() if isinstance(name, str)}


def _migrate_jackknife(record: dict[str, Any]) -> None:
    reason = record["limitations"]
    record["limitations"] = (
        [migrate_sentence(reason, "jackknife.row_fallback", Severity.WARNING)] if reason else []
    )
    record["effective_unit_counts"] = np.full(record["parameter_count"], np.nan)
    record["external_run"] = None


def _migrate_comparison(record: dict[str, Any]) -> None:
    record["headline"] = [migrate_sentence(text) for text in record["headline"]]
    record["reference_reason"] = migrate_sentence(record["reference_reason"])
    record["notes"] = [migrate_sentence(text) for text in record["notes"]]
    record["reasons"] = {
        method: migrate_sentence(text, "compare.no_reference" if text == "there is no reference" else "note")
        for method, text in record["table"]["reason"].items()
    }


def migrate_sentence(text: str, code: str = "note", severity: Severity = Severity.INFO) -> dict[str, Any]:
    """Convert a sentence to the record of a diagnostic that prints it unchanged."""
    return Diagnostic.from_text(code, severity, text).to_record()
