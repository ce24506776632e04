"""Record how a corpus of programs is weighted, and check the code against that record.

    python benchmarks/pin_behaviour.py record tests/cases tests/cases/pinned_behaviour.json
    python benchmarks/pin_behaviour.py check CORPUS.pkl RECORD.json --parts terms gradient --match brms

A corpus is a directory of cases (`model.stan` beside `data.json`), or a pickled list of dicts with the keys `name`,
`text`, `data` and `options`, and optionally `skip`, a list of parts that are too slow for that entry
("model" analyses the text without loading it on an engine).

    terms      the line, role, outcomes and weight count of each term, the units, and the weight layout; or the refusal
    gradient   the weighted gradient at a seeded point, under seeded weights on the observations and the prior
    effects    the group effects, their groups, and the marginal density; or the refusal

`check` exits with status 1 if any entry differs. Nothing here compiles with CmdStan.
"""

import argparse
import json
import pickle
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from bbstan import BBStanError, Model

Entry = dict[str, Any]
Record = dict[str, Any]

PARTS = ("terms", "gradient", "effects")
TOLERANCES = {"gradient": 1e-7, "effects": 2e-3}
"""Relative to the largest magnitude in a list. The marginal density depends on where an optimiser stopped."""
PROJECTION_COUNT = 4


def adapt_internals(entry: Entry) -> SimpleNamespace:
    """Return functions that give plain data for `entry`. This is the only code here that imports bbstan's internals."""
    from bbstan.analysis.program_analysis import ProgramAnalyzer
    from bbstan.analysis.terms.term import Role
    from bbstan.frontend import Source, parse
    from bbstan.model.marginal.effects import build_marginal_model, find_group_effects
    from bbstan.model.weighted.layout import create_units, create_weight_layout
    from bbstan.model.weighted.loading import analyze_model
    from bbstan.model.weighted.model import build_weighted_model
    from bbstan.model.weighted.options import ObservationOptions

    keywords = dict(entry["options"])
    ask = keywords.pop("ask", True)
    options = ObservationOptions(**keywords)

    @cache
    def load_model() -> Model | None:
        if "model" in entry.get("skip", ()):
            return None
        try:
            model = Model(Source.from_text(entry["text"]), entry["data"], "embedded", seed=1)
            _ = model.loaded
        except BBStanError:
            return None
        return model

    def classify_terms() -> tuple[list[tuple[str, str, Sequence[str], int]], Any, Any]:
        """Return (location, role, outcomes, weight count) for each term, the `Units` and the `WeightLayout`."""
        if model := load_model():
            analysis = analyze_model(model, options, ask)
        else:
            analyzer = ProgramAnalyzer(parse(Source.from_text(entry["text"])), entry["data"])
            analysis = analyzer.find_observations(options.to_spec(ask))
        role_names = {Role.LIKELIHOOD: "likelihood", Role.ASSUMED_PRIOR: "doubtful prior"}
        terms = [
            (
                analysis.flow.program.locate_node(term.site.statement),
                role_names.get(term.role, "prior"),
                term.outcomes,
                sum(len(analysis.weight_indices[group]) for group in term.groups),
            )
            for term in analysis.terms
            if term.parameters
        ]
        return terms, create_units(analysis), create_weight_layout(analysis)

    def load_weighted_density() -> Any:
        """Return a `WeightedDensity` whose last weight is the prior's."""
        return build_weighted_model(load_model(), options, jacobian=True, weigh_prior=True, ask=ask).density

    return SimpleNamespace(
        load_model=load_model,
        classify_terms=classify_terms,
        load_weighted_density=load_weighted_density,
        list_likely_effects=lambda: find_group_effects(load_model()),
        load_marginal_model=lambda: build_marginal_model(load_model(), options),
    )


def compute_checksum(values: Any) -> int:
    return zlib.crc32(np.asarray(values, dtype="<i8").tobytes())


def round_floats(values: Any) -> list[float | None]:
    return [float(f"{value:.10g}") if np.isfinite(value) else None for value in values]


def project_gradient(gradient: np.ndarray) -> list[float | None]:
    """Return a short gradient whole, and seeded random projections of a long one."""
    if len(gradient) > PROJECTION_COUNT:
        gradient = np.random.default_rng(3).standard_normal((PROJECTION_COUNT, len(gradient))) @ gradient
    return round_floats(gradient)


def generate_points(dimension: int) -> np.ndarray:
    radii = np.array([[0.5], [0.1], [0.01], [1.0], [2.0]])
    return radii * np.random.default_rng(1).uniform(-1, 1, (len(radii), dimension))


def generate_weights(count: int) -> np.ndarray:
    return np.random.default_rng(2).uniform(0.2, 2.5, count)


def parse_line_number(text: str) -> int | None:
    match = re.search(r"\bline (\d+)", text)
    return int(match[1]) if match else None


def record_refusal(error: BBStanError) -> Record:
    """The cause is compared by the options that the message names, so that it can be reworded."""
    message = str(error)
    return {
        "refused": True,
        "line": parse_line_number(message.splitlines()[0]),
        "options": sorted(set(re.findall(r"\b(paired|unit|effects)=", message))),
        "message": message.splitlines()[0],
    }


def record_terms(internals: SimpleNamespace) -> Record:
    terms, units, layout = internals.classify_terms()
    distinct_terms = {
        (parse_line_number(location), role, ",".join(sorted(outcomes)), count)
        for location, role, outcomes, count in terms
    }
    return {
        "terms": [list(term) for term in sorted(distinct_terms)],
        "weight_count": len(units.counts),
        "observation_count": int(units.counts.sum()),
        "sample_count": len(np.unique(units.samples)),
        "units_checksum": compute_checksum([units.counts, units.samples, units.rows]),
        "layout": {
            name: sorted(getattr(layout, name))
            for name in ("count_variables", "elements", "untraced_variables", "totals", "multipliers")
            if getattr(layout, name)
        },
    }


def record_gradient(internals: SimpleNamespace) -> Record:
    model = internals.load_model()
    if model is None:
        return {"unavailable": True}
    density = internals.load_weighted_density()
    log_densities, gradients = density.evaluate(
        generate_points(model.dims), generate_weights(density.weight_count)
    )
    is_finite = np.isfinite(log_densities) & np.isfinite(gradients).all(axis=1)
    return {"gradient": project_gradient(gradients[is_finite.argmax()])}


def record_effects(internals: SimpleNamespace) -> Record:
    if internals.load_model() is None:
        return {"unavailable": True}
    record: Record = {"likely_effects": internals.list_likely_effects()}
    try:
        marginal = internals.load_marginal_model()
        if marginal is None:
            return record
        record |= {"effects": list(marginal.effects), "group_count": marginal.group_count}
        if marginal.group_of_row is not None:
            record["groups_checksum"] = compute_checksum(marginal.group_of_row)
        density = marginal.build_marginal_density(weigh_prior=True)
        record["is_exact"] = density.integrator.is_exact
    except BBStanError as error:
        return record | record_refusal(error) | {"effects": sorted(getattr(error, "effects", ()))}
    log_densities, gradients = density.evaluate(
        generate_points(marginal.dims)[:2], generate_weights(density.weight_count)
    )
    # A difference, because the log density is defined up to a constant.
    with np.errstate(invalid="ignore"):
        record["log_density_difference"] = round_floats([log_densities[0] - log_densities[1]])
    return record | {"gradient": project_gradient(gradients[0])}


RECORDERS: dict[str, Callable[[SimpleNamespace], Record]] = {
    "terms": record_terms,
    "gradient": record_gradient,
    "effects": record_effects,
}


def record_entry(entry: Entry, parts: Sequence[str] = PARTS) -> Record:
    """Return the record of each of `parts`. An exception that is not a `BBStanError` is recorded as a crash."""
    internals, record = adapt_internals(entry), {}
    for part in parts:
        is_refused = part == "gradient" and "refused" in record.get("terms", ())
        if is_refused or part in entry.get("skip", ()):
            continue
        try:
            record[part] = RECORDERS[part](internals)
        except BBStanError as error:
            record[part] = record_refusal(error)
        except Exception as error:
            record[part] = {"crashed": type(error).__name__, "message": str(error)[:200]}
    return record


def is_close(expected: Any, actual: Any, tolerance: float) -> bool:
    if expected is None or actual is None or len(expected) != len(actual):
        return False
    expected, actual = np.array(expected, dtype=float), np.array(actual, dtype=float)
    magnitude = 1e-3 + np.abs(np.nan_to_num(expected)).max(initial=0)
    return np.allclose(expected, actual, rtol=0, atol=tolerance * magnitude, equal_nan=True)


def find_differences(expected: Record, actual: Record) -> Iterator[str]:
    """Describe each difference, in the parts that both records have and that could be computed when recorded."""
    for part in PARTS:
        if part not in expected or part not in actual or expected[part].keys() & {"unavailable", "crashed"}:
            continue
        old, new = expected[part], actual[part]
        if any((key in old) != (key in new) for key in ("refused", "crashed", "unavailable")):
            yield f"{part}: expected {old}, got {new}"
            continue
        for key in sorted((old.keys() | new.keys()) - {"message"}):
            if key in ("gradient", "log_density_difference"):
                is_same = is_close(old.get(key), new.get(key), TOLERANCES[part])
            else:
                is_same = old.get(key) == new.get(key)
            if not is_same:
                messages = f" ({old['message']} | {new['message']})" if "refused" in old else ""
                yield f"{part}.{key}: expected {old.get(key)}, got {new.get(key)}{messages}"


def read_corpus(path: Path) -> list[Entry]:
    if path.is_file():
        return pickle.loads(path.read_bytes())
    entries = []
    for data_file in sorted(path.rglob("data.json")):
        program_file, expected_file = data_file.with_name("model.stan"), data_file.with_name("expected.json")
        if program_file.exists() and expected_file.exists():
            entries.append(
                {
                    "name": data_file.parent.relative_to(path).as_posix(),
                    "text": program_file.read_text(encoding="utf-8"),
                    "data": json.loads(data_file.read_bytes()),
                    "options": json.loads(expected_file.read_bytes()).get("options", {}),
                }
            )
    return entries


def write_records(path: Path, records: dict[str, Record]) -> None:
    lines = [f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["record", "check"])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("record_file", type=Path, help="`record` updates only the selected entries and parts")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--match", default="", help="a regular expression that selects entries by name")
    parser.add_argument("--every", type=int, default=1, help="select every n-th entry")
    parser.add_argument("--verbose", action="store_true", help="print each entry's name and CPU time")
    arguments = parser.parse_args()
    entries = [entry for entry in read_corpus(arguments.corpus) if re.search(arguments.match, entry["name"])]
    entries, is_check = entries[:: arguments.every], arguments.command == "check"
    records = (
        json.loads(arguments.record_file.read_bytes()) if is_check or arguments.record_file.exists() else {}
    )
    if is_check:
        entries = [entry for entry in entries if entry["name"] in records]

    failure_count = 0
    for entry in entries:
        name, start_time = entry["name"], time.process_time()
        actual = record_entry(entry, arguments.parts)
        if arguments.verbose:
            print(f"{time.process_time() - start_time:6.2f} s  {name}", flush=True)
        if not is_check:
            unselected = {
                part: old for part, old in records.get(name, {}).items() if part not in arguments.parts
            }
            records[name] = unselected | actual
        elif differences := list(find_differences(records[name], actual)):
            failure_count += 1
            print(name, *differences, sep="\n    ", flush=True)
    if is_check:
        print(f"{failure_count} of {len(entries)} entries differ")
    else:
        write_records(arguments.record_file, records)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
