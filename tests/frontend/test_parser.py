"""Reading Stan programs: includes, the grammar, declarations, and mutations of valid programs."""

import pickle
import random
import re
from pathlib import Path

import numpy as np
import pytest
from weighting_table import analyze_program, print_weighted

from bbstan.errors import BBStanError
from bbstan.frontend import Source, get_data_variables, parse, parser, read_source

EVERYTHING = """
functions {
  real f(data array[,] real v, tuple(real, int) pair);
  real f(data array[,] real v, tuple(real, int) pair) { return v[1, 1] + pair.1; }
  void note_lp(real v) { v ~ std_normal(); return; }
}
data {
  int<lower=1> N, K;
  array[N, K - 1] int<lower=0, upper=max(N, 3)> counts;
  cov_matrix[K] S;
  vector[N] y;
}
transformed data {
  tuple(real, array[2] tuple(int, complex)) odd = (1_000.5e-3, {(1, 2i), (2, .5i)});
  odd.2[1].1 = 3 %/% 2;
}
parameters {
  real<offset=1, multiplier=2> a;
  sum_to_zero_vector[K] b;
  array[2] real<upper=a> c;
}
transformed parameters {
  jacobian += a;
  row_vector[2] r = [1, -2 ^ -a] ./ [3, 4] .^ 2;
}
model {
  real lp = 0;
  profile("all") { {a, c[1]} ~ normal(0, 1) T[, 9]; }
  for (n in 1:N) if (!(n > 1 && a <= 2 || n != 3)) continue; else if (a) break; else ;
  while (0) print("// #include nothing", (S \\ b)'[:], S[2:, :1]);
  for (v in y) lp += v > 0 ? normal_lpdf(v | a, 1) : normal_lcdf(0 | a, 1);
  y[2:N] ~ cauchy(a * y[1:N - 1], 1);
  target += lp;
  note_lp(a);
}
"""


def test_blocks_and_declarations():
    program = parse(Source.from_text(EVERYTHING))
    assert {"note_lp", "cauchy_lpdf", "y", "S"} <= program.find_identifiers("model")
    assert [
        (item.name, item.type_spec.kind, item.type_spec.is_constrained, item.variable_names)
        for item in program.get_declarations("parameters")
    ] == [("a", "real", False, set()), ("b", "sum_to_zero_vector", True, {"K"}), ("c", "real", True, {"a"})]
    assert program.get_declarations("transformed data")[0].type_spec.element_kind == "tuple"
    assert program.get_declarations("generated quantities") == []
    assert pickle.loads(pickle.dumps(program)).block_bodies.keys() == program.block_bodies.keys()


def test_data_variables():
    n, k, counts, covariance, _ = get_data_variables(parse(Source.from_text(EVERYTHING)))
    values = {"N": 2, "K": 5}
    assert (n.name, k.name, k.lower.evaluate({}), k.source_location) == ("N", "K", 1, "program, line 8")
    assert [size.evaluate(values) for size in counts.shape + covariance.shape] == [2, 4, 5, 5]
    assert (counts.upper.text, counts.upper.names, counts.upper.evaluate(values)) == ("max(N, 3)", {"N"}, 3)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("-7 / 2", -3),
        ("7.0 / 2", 3.5),
        ("-7 % 4", -3),
        ("-2 ^ 2", -4),
        ("2 ^ 3 ^ 2", 512),
        ("2 * 7 %/% 2", 6),
        ("n[2] > 2 ? sum(n[2:]) : 0", 8),
        ("rows(v) + 10 * cols(v) + 100 * size(n)", 312),
        ("n[0]", None),
        ("1 / 0", None),
        ("mine(n)", None),
    ],
)
def test_formulas_follow_stan(text, value):
    program = parse(Source.from_text(f"data {{ array[3] int n; vector[2] v; real<lower=({text})> q; }}"))
    assert (
        get_data_variables(program)[-1].lower.evaluate({"n": np.array([1, 3, 5]), "v": np.ones(2)}) == value
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x + 1;", "not a Stan statement"),
        ("x ~ normal(0, 1;", "does not allow `;`"),
        ("x = \u22121;", "character"),
        ("} data {", "in this order"),
    ],
)
def test_a_malformed_program_is_quoted(line, message):
    with pytest.raises(BBStanError, match=message) as error_info:
        parse(Source.from_text(f"model {{\n  {line}\n}}", "old.stan"))
    assert str(error_info.value).startswith("old.stan, line 2: ")
    assert line in str(error_info.value)


def test_includes_are_inlined_and_traced(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "model.stan").write_bytes(
        b'\xef\xbb\xbfdata {\r\n#include "parts/a.stan"\r\n}\r\n// #include none'
    )
    (tmp_path / "parts" / "a.stan").write_text("int N;\n#include <b.stan>\n")
    (tmp_path / "parts" / "b.stan").write_text("\n\nreal y; // no newline")
    source = read_source(tmp_path / "model.stan")
    assert [each.source_location for each in get_data_variables(parse(source))] == [
        "parts/a.stan, line 1",
        "b.stan, line 3",
    ]
    assert source.locate_offset(source.text.index("}")) == "model.stan, line 3"


@pytest.mark.parametrize(
    ("included", "message"), [("model.stan", "including itself"), ("none.stan", "cannot find")]
)
def test_a_bad_include_is_a_clear_error(tmp_path, included, message):
    (tmp_path / "model.stan").write_text(f"\n#include {included}\n")
    with pytest.raises(BBStanError, match=f"model.stan, line 2: .*{message}"):
        read_source(tmp_path / "model.stan")


def test_the_parser_survives_a_bad_cache(tmp_path, monkeypatch):
    def parse_block_name():
        return parser._load_parser.__wrapped__().parse("model { }")[0].name

    monkeypatch.setenv("BBSTAN_CACHE", str(tmp_path))
    assert parse_block_name() == "model"
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:500])
    assert parse_block_name() == "model"
    monkeypatch.setenv("BBSTAN_CACHE", str(file / "not a directory"))
    assert parse_block_name() == "model"


def mutate_text(text, rng):
    tokens = re.findall(r"\w+|\s+|\S", text)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at, other = rng.randrange(len(tokens)), rng.choice(tokens)
        alike = [token for token in tokens if token[:1].isalnum() == tokens[at][:1].isalnum()]
        noise = rng.choice(["/*", '"', "#include ", "\0", "\u00e9", "[]", "()", "'", "9" * 5000])
        tokens[at] = rng.choice(["", other, tokens[at] + other, noise, *rng.choices(alike, k=6)]) or " "
    return "".join(tokens)


@pytest.mark.parametrize("seed", range(3))
def test_a_mutated_program_gives_a_result_or_a_clear_error(seed):
    rng, outcomes = random.Random(seed), set()
    texts = [path.read_text() for path in sorted((Path(__file__).parents[1] / "cases").rglob("model.stan"))]
    for text in rng.choices([*texts, *[EVERYTHING] * 8], k=1000):
        try:
            program = parse(Source.from_text(mutate_text(text, rng)))
            for variable in get_data_variables(program):
                [size.evaluate({"N": 5}) for size in variable.shape]
            print_weighted(analyze_program(program, {"N": 5}), "switch", weights_prior=True)
            outcomes.add("weighted")
        except BBStanError as error:
            assert str(error).startswith("program")
            outcomes.add("refused")
    assert outcomes == {"weighted", "refused"}
