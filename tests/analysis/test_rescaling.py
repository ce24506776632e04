"""Which statistics a model centres or scales by, and which outputs repeat them as back-transforms."""

import pytest

from bbstan.analysis.rescaling import analyse_rescaling
from bbstan.analysis.use_def import find_model_dependencies
from bbstan.frontend import Source, parse

LIKELIHOOD = "y ~ normal(a + b * z, 1);"


def analyse_program(transformed_data, outputs, model=LIKELIHOOD):
    """Return the source texts of the model's statistics, of the back-transforms, and of the conflicts."""
    program = parse(
        Source.from_text(f"""functions {{
          vector standardise(vector v) {{ return (v - mean(v)) / sd(v); }}
          real centred_lpdf(vector y, vector x, real a, real b) {{ return normal_lpdf(y | a + b * (x - mean(x)), 1); }}
        }}
        data {{ int N; vector[N] x; vector[N] y; }} transformed data {{ vector[N] z; {transformed_data} }}
        parameters {{ real a; real b; }} model {{ {model} }} generated quantities {{ {outputs} }}""")
    )
    analysis = analyse_rescaling(program, find_model_dependencies(program))
    back_transforms, conflicts = (
        [site[-1] for site in sites] for sites in (analysis.back_transforms, analysis.conflicts)
    )
    return [
        sorted(map(program.quote_node, nodes))
        for nodes in (analysis.model_statistics, back_transforms, conflicts)
    ]


@pytest.mark.parametrize(
    ("transformed_data", "outputs", "expected"),
    [
        ("z = x / sd(x);", "real slope = b / sd(x); real per_sd = slope * sqrt(variance(x));", ["sd(x)"]),
        ("z = standardise(x);", "real intercept = a - b * mean(x) / sd(x);", ["mean(x)", "sd(x)"]),
        ("z = x - mean(x);", "real product = b * mean(x); real other = a - b * mean(y);", []),
        ("z = log(x) - mean(log(x));", "real intercept = a - b * mean(x);", []),
        ("z = x - sum(x) / N;", "real intercept = a - b * (sum(x) / N);", ["N", "sum(x)"]),
        ("if (N > 1) z = x / sd(x); else z = x;", "real slope = b / sd(x);", ["sd(x)"]),
        ("if (N < 2) z = x; else z = x / sd(x);", "real slope = b / sd(x);", ["sd(x)"]),
        (
            "real m = 0; for (n in 1:N) m += x[n] / N; z = x - m;",
            "real c = 0; for (n in 1:N) c += x[n] / N; real intercept = a - b * c;",
            ["c += x[n] / N;"],
        ),
        ("z = x;", "real slope = b / sd(x);", []),
    ],
)
def test_back_transforms(transformed_data, outputs, expected):
    assert analyse_program(transformed_data, outputs) == [[], expected, []]


@pytest.mark.parametrize(
    "model",
    [
        "y ~ normal(a + b * (x - mean(x)), 1);",
        "target += centred_lpdf(y | x, a, b);",
        "y ~ centred(x, a, b);",
    ],
)
def test_centring_in_model_block(model):
    statistics, back_transforms, _ = analyse_program("", "real intercept = a - b * mean(x);", model)
    assert len(statistics) == 1 and back_transforms == ["mean(x)"]


def test_prior_scale_is_not_a_rescaling():
    model = "b ~ normal(0, 1 / sd(x)); y ~ normal(a + b * x, 1);"
    assert analyse_program("", "real slope = b / sd(x);", model) == [[], [], []]


def test_variable_used_as_back_transform_and_as_summary_is_a_conflict():
    outputs = "real spread = sd(x); real slope = b / spread; real per_sd = slope * spread;"
    assert analyse_program("z = x / sd(x);", outputs) == [[], ["sd(x)"], ["slope * spread"]]
