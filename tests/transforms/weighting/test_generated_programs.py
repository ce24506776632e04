"""The rule, on programs put together at random: a whole weight is a repeated observation."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from weighting_table import TABLE, print_weighted

# In these, `@` stands for the subscript that picks rows.
PREDICTORS = ["a", "a * x@", "a + X@ * b", "e[g@]", "a * t@ - e[g@]", "centred@ * a"]
DENSITIES = [
    ("y", "normal", "{}, s"),
    ("z", "student_t", "3 + s, {}, 1"),
    ("logged", "logistic", "{}, s"),
    ("t", "lognormal", "{}, s"),
    ("t", "weibull", "1 + s, exp({})"),
    ("k", "poisson_log", "{}"),
    ("k", "neg_binomial_2_log", "{}, s"),
    ("d", "bernoulli_logit", "{}"),
    ("d", "binomial_logit", "c@, {}"),
]
# How the rows are visited: the subscripts, each with the text around its statement.
VISITS = [
    [("", "{}")],
    [("[n]", "for (n in 1:N) {}")],
    [("[N + 1 - n]", "for (n in 1:N) {}")],
    [("[1:2]", "{}"), ("[3:N]", "{}")],
    [("[order]", "{}")],
    [("[n]", "for (n in 1:N) if (d[n]) {}"), ("[n]", "for (n in 1:N) if (!d[n]) {}")],
    [("[n]", "for (j in 1:J) for (n in 1:N) if (g[n] == j) {}")],
    [("[n]", "{{ int n = 0; while (n < N) {{ n += 1; {} }} }}")],
]
STATEMENTS = [
    "{variate} ~ {family}({arguments});",
    "target += {call};",
    "target += 0.5 * {call};",
    "total += {call};",
    "total = total - (-{call});",
]
PRIORS = [
    "",
    "a ~ normal(0, 2);",
    "target += normal_lpdf(b | m0, s) - log(s);",
    "total += cauchy_lpdf(e | a, 1);",
]
PREPARE = "vector[N] logged = log(t); vector[N] centred = x - U; array[N] int order = sort_indices_asc(u);"


@st.composite
def generate_likelihoods(draw):
    variate, family, arguments = draw(st.sampled_from(DENSITIES))
    arguments = arguments.format(draw(st.sampled_from(PREDICTORS)))
    suffix = "lpmf" if variate in "kd" else "lpdf"
    call = f"{family}_{suffix}({variate}@ | {arguments})"
    statement = draw(st.sampled_from(STATEMENTS)).format(
        variate=f"{variate}@", family=family, arguments=arguments, call=call
    )
    visits = draw(st.sampled_from(VISITS))
    return " ".join(around.format(statement.replace("@", subscript)) for subscript, around in visits)


@settings(derandomize=True, database=None, deadline=None, max_examples=80)
@given(
    statements=st.lists(generate_likelihoods(), min_size=1, max_size=3),
    prior=st.sampled_from(PRIORS),
    censored=st.sampled_from([0, 5]),
    repeats=st.lists(st.integers(0, 4), min_size=8, max_size=8).filter(lambda value: sum(value[:7]) > 2),
)
def test_a_whole_weight_is_a_repeated_observation(statements, prior, censored, repeats):
    if censored:
        statements = [*statements, "r ~ cauchy(a, s); target += (units - N) * cauchy_lccdf(U | a, s);"]
    model = f"real total = 0; {prior} {' '.join(statements)} target += total;"
    text = TABLE.create_program(model, prepare=PREPARE, data="int units;")
    data = TABLE.create_data() | {"units": 7 + censored}
    weighted = print_weighted(TABLE.analyze_text(text, data, paired=True, unit="row"), "parameters")
    repeated = TABLE.create_data(repeats[:7]) | {"units": sum(repeats[:7]) + censored * repeats[7]}
    actual = TABLE.compute_gradient(weighted, data, repeats if censored else repeats[:7])
    np.testing.assert_allclose(actual, TABLE.compute_gradient(text, repeated), rtol=1e-7, atol=1e-9)
