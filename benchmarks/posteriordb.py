"""Weight every program of posteriordb, check the result, and print the counts.

    python benchmarks/posteriordb.py PATH/TO/posteriordb

Each weighted program must have the original's gradient at unit weights. It is then held to an oracle that
uses only the unmodified program: repeated rows where rows can be repeated, or else a change to the last row.
"""

import argparse
import json
import sys
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import stanli

import bbstan.engines.embedded.engine  # noqa: F401 (switches off a faulty pass of stanli)
from bbstan.analysis.observations.outcomes import ObservationSpec
from bbstan.analysis.program_analysis import ProgramAnalysis, ProgramAnalyzer
from bbstan.errors import BBStanError
from bbstan.frontend import Program, parse, read_source
from bbstan.frontend.printer import format_expression
from bbstan.model.stan import Model
from bbstan.model.weighted.loading import analyze_model
from bbstan.model.weighted.options import ObservationOptions
from bbstan.transforms.weighting.program import build_weighted_program

Data = dict[str, Any]


def find_smallest_data(database: Path) -> dict[str, Path]:
    """For each model, the smallest of its data sets that the checkout has."""
    files = defaultdict(list)
    for path in sorted((database / "posteriors").glob("*.json")):
        posterior = json.loads(path.read_text(encoding="utf-8"))
        file = database / "data" / "data" / f"{posterior['data_name']}.json.zip"
        if file.exists():
            files[posterior["model_name"]].append(file)
    return {name: min(paths, key=lambda file: file.stat().st_size) for name, paths in files.items()}


def read_data(file: Path | None) -> Data:
    if file is None:
        return {}
    with zipfile.ZipFile(file) as archive:
        return {
            name: np.array(value)[()]
            for name, value in json.loads(archive.read(archive.namelist()[0])).items()
        }


def compute_gradient(text: str, data: Data, point: np.ndarray, weights: Any = ()) -> np.ndarray:
    model = stanli.Model(stan_code=text, data=data)
    return model.log_prob_grad(np.concatenate([point, weights]))[1][: len(point)]


def is_close(a: np.ndarray, b: np.ndarray, tolerance: float = 1e-6) -> bool:
    return bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b))


def find_valid_point(program: Program, data: Data) -> np.ndarray:
    model = stanli.Model(stan_code=program.text, data=data)
    rng = np.random.default_rng(1)
    for _ in range(500):
        point = rng.normal(size=model.n_unconstrained) * rng.choice([0.2, 1])
        try:
            value, slope = model.log_prob_grad(point)
        except RuntimeError:
            continue
        if np.isfinite(value) and np.isfinite(slope).all():
            return point
    raise RuntimeError("found no point at which the original program can be evaluated")


def repeat_rows(program: Program, data: Data, count: str, repeats: np.ndarray) -> Data:
    symbols = [declaration.symbol for declaration in program.get_declarations("data")]
    rows = [symbol.name for symbol in symbols if symbol.shape and format_expression(symbol.shape[0]) == count]
    return (
        data | {name: np.repeat(data[name], repeats, axis=0) for name in rows} | {count: int(repeats.sum())}
    )


def compute_repeated_gradient(
    program: Program, data: Data, count: str, point: np.ndarray, repeats: np.ndarray
) -> Any:
    """The gradient on repeated rows, or None if the program is not a plain sum over those rows."""
    if count in program.find_identifiers("parameters"):
        return None
    if program.find_identifiers("transformed data") & {"mean", "sd"}:
        return None  # Repeating rows would move the centre and scale.
    try:
        unit, repeated, doubled = (
            compute_gradient(program.text, repeat_rows(program, data, count, times), point)
            for times in (np.ones_like(repeats), repeats, 2 * repeats - 1)
        )
    except (RuntimeError, ValueError):  # Repeating rows made the data invalid, or added parameters.
        return None
    return (
        repeated if is_close(doubled - repeated, repeated - unit) and not is_close(repeated, unit) else None
    )


def change_last_row(data: Data, outcome: str) -> Data:
    rows = np.array(data[outcome])
    # The smallest, so that a count stays within its number of trials.
    rows[-1] = min((row for row in rows if np.any(row != rows[-1])), key=np.sum)
    return data | {outcome: rows}


def check_weights(program: Program, analysis: ProgramAnalysis, data: Data) -> str:
    """Which oracle confirms the weights, or how they fail."""
    text, point = build_weighted_program(analysis, "parameters").text, find_valid_point(program, data)
    rows, size = analysis.weight_count, " + ".join(format_expression(group.size) for group in analysis.groups)
    original = compute_gradient(program.text, data, point)
    if not is_close(compute_gradient(text, data, point, np.ones(rows)), original):
        return "WRONG at unit weights"
    if size not in data or analysis.groups[0].counts is not None:
        return "weighted by trials, elements or several samples, and checked at unit weights"
    weights = np.random.default_rng(2).integers(1, 5, rows)
    weights[-1] = 6
    weighted = compute_gradient(text, data, point, weights)
    if (expected := compute_repeated_gradient(program, data, size, point, weights)) is not None:
        return (
            "weighted, as repeated rows confirm" if is_close(weighted, expected) else "WRONG on repeated rows"
        )
    if analysis.outcomes[0] not in data:
        return "weighted, checked at unit weights only"
    changed = change_last_row(data, analysis.outcomes[0])
    try:
        effect = compute_gradient(program.text, changed, point) - original
    except (RuntimeError, ValueError):
        effect = np.zeros(1)
    bounded = analysis.outcomes[0] in program.find_identifiers("parameters")
    if bounded or np.linalg.norm(effect) <= 1e-9 * np.linalg.norm(original):
        return "weighted, checked at unit weights only"
    # A small difference of large gradients, some of which come from an ODE solver.
    agrees = is_close(compute_gradient(text, changed, point, weights) - weighted, weights[-1] * effect, 1e-4)
    return "weighted, as a changed row confirms" if agrees else "WRONG on a changed row"


def classify_program(path: Path, data: Data) -> tuple[str, str]:
    program = parse(read_source(path))
    try:
        analysis = (
            analyze_model(Model(path, data), ObservationOptions())
            if data
            else ProgramAnalyzer(program, data).find_observations(ObservationSpec(unit="row"))
        )
    except BBStanError as error:
        return "refused", str(error).splitlines()[0]
    return check_weights(program, analysis, data) if data else "weighted, with no data to check on", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout
    database = checkout if checkout.name == "posterior_database" else checkout / "posterior_database"
    paths = sorted((database / "models" / "stan").glob("*.stan"))
    if not paths:
        parser.error(f"there are no Stan programs under {database}")
    files, results = find_smallest_data(database), defaultdict(list)
    for path in paths:
        result, detail = classify_program(path, read_data(files.get(path.stem)))
        results[result].append(detail or path.stem)
    print(f"{len(paths):4} programs read")
    for result, details in sorted(results.items(), key=lambda pair: -len(pair[1])):
        print(f"{len(details):4} {result}")
        if not result.endswith(("confirm", "confirms")):
            print(*(f"       {detail}" for detail in details), sep="\n")
    return any(result.startswith("WRONG") for result in results)


if __name__ == "__main__":
    sys.exit(main())
