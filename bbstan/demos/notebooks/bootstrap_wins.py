import marimo

app = marimo.App(width="medium", app_title="When the bootstrap wins")


@app.cell
def _():
    import marimo as mo
    import numpy as np
    import pandas as pd
    import plotnine as p9

    import bbstan
    from bbstan.demos.lessons import picture

    return bbstan, mo, np, p9, pd, picture


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # When the bootstrap wins

    A Poisson regression says that a count's variance equals its mean. Real counts often vary more. Here we simulate
    many data sets with a true slope of 0.5, fit the Poisson model to each, and count how often each method's 95%
    interval covers that slope. At first the model is right. Raise the variance to make it wrong.

    - The **posterior** interval comes from MCMC. Its width rests on the model's variance.
    - The **bootstrap** gives the observations random weights and refits, many times. Its interval is the spread of
      those fits.
    - The **jackknife** asks how far the estimate would move if each observation were left out in turn, and adds up the
      squares of those moves to get the estimate's variance. bbstan uses the *infinitesimal* jackknife, which needs no
      refitting: an observation's effect is the covariance, over the MCMC draws, of the slope with that observation's
      log likelihood.

    The last two each give two intervals. The **raw** one (`interval="percentile"`) takes the spread in the sample at
    face value. The **calibrated** one, bbstan's default, allows for two things: a fit lies closer to its own data than
    to new data, and a spread estimated from few rows is noisy. Lower N to see the two intervals separate.
    """)
    return


@app.cell
def _(mo):
    dispersion = mo.ui.slider(
        steps=[1, 2, 4, 8], value=1, label="variance / mean", show_value=True, debounce=True
    )
    sample_size = mo.ui.slider(
        steps=[6, 10, 30, 100, 300], value=100, label="N", show_value=True, debounce=True
    )
    repeats = mo.ui.slider(steps=[40, 100, 200], value=40, label="data sets", show_value=True, debounce=True)
    mo.hstack([dispersion, sample_size, repeats], wrap=True)
    return dispersion, repeats, sample_size


@app.cell
def _(bbstan, dispersion, mo, np, pd, repeats, sample_size):
    program = """
    data { int N; vector[N] x; array[N] int y; }
    parameters { real a; real b; }
    model {
      a ~ normal(0, 5);
      b ~ normal(0, 5);
      y ~ poisson_log(a + b * x);
    }
    """
    true_slope = 0.5

    def simulate_data(rng):
        x = rng.uniform(-1.5, 1.5, sample_size.value)
        mean, excess_variance = np.exp(2 + true_slope * x), dispersion.value - 1
        # A rate that varies by a gamma distribution keeps the mean, and multiplies the variance.
        return {
            "x": x,
            "y": rng.poisson(rng.gamma(mean / excess_variance, excess_variance) if excess_variance else mean),
        }

    def compute_intervals(seed):
        model = bbstan.Model(program, simulate_data(np.random.default_rng(seed)))
        posterior = bbstan.sample(model, 1000, seed)
        bootstrap = bbstan.bootstrap(model, 400, seed)
        jackknife = bbstan.jackknife(model, seed, fit=posterior)
        rows = [("posterior", "raw", *posterior.summary("b").loc["b", ["2.5%", "97.5%"]])]
        for kind, interval in [("raw", "percentile"), ("calibrated", "calibrated")]:
            bootstrap_summary = bootstrap.summary("b", interval=interval)
            jackknife_summary = jackknife.summary("b", interval=interval)
            rows.append(("bootstrap", kind, *bootstrap_summary.loc["b", ["2.5%", "97.5%"]]))
            rows.append(("jackknife", kind, *jackknife_summary.loc["b", ["robust_2.5%", "robust_97.5%"]]))
        return [(seed, *row) for row in rows]

    seeds = mo.status.progress_bar(range(1, repeats.value + 1), title="Fitting", remove_on_exit=True)
    results = pd.DataFrame(
        [row for seed in seeds for row in compute_intervals(seed)],
        columns=["set", "method", "kind", "low", "high"],
    )
    results["method"] = pd.Categorical(results["method"], ["posterior", "bootstrap", "jackknife"])
    results["kind"] = pd.Categorical(results["kind"], ["raw", "calibrated"])
    results["width"] = results["high"] - results["low"]
    results["covers"] = (results["low"] < true_slope) & (true_slope < results["high"])
    return results, true_slope


@app.cell
def _(mo, results):
    mo.hstack(
        [
            mo.stat(
                f"{intervals['covers'].mean():.0%}",
                f"coverage of the {method}" + ("" if method == "posterior" else f", {kind}"),
                f"median width {intervals['width'].median():.2f}",
            )
            for (method, kind), intervals in results.groupby(["method", "kind"], observed=True)
        ],
        wrap=True,
    )
    return


@app.cell
def _(p9, picture, results, true_slope):
    picture(
        p9.ggplot(results, p9.aes("set", ymin="low", ymax="high", colour="covers"))
        + p9.geom_linerange(data=results[results["kind"] == "calibrated"], size=0.4, show_legend=False)
        + p9.geom_linerange(data=results[results["kind"] == "raw"], size=1.1, show_legend=False)
        + p9.geom_hline(yintercept=true_slope)
        + p9.scale_colour_manual({True: "#888888", False: "#D55E00"})
        + p9.facet_wrap("method")
        + p9.labs(x="data set", y="slope")
        + p9.theme(figure_size=(8, 3.8)),
        "Each method's 95% intervals: thick lines are raw, and thin lines are calibrated. The orange ones miss the "
        "true slope, which is the black line.",
    )
    return


@app.cell(hide_code=True)
def _(mo):
    mo.vstack(
        [
            mo.md("## Exercises"),
            mo.accordion(
                {
                    "(1) Set the variance to 4 times the mean. What coverage should the posterior have?": (
                        "The slope now varies twice as much, and the posterior is no wider. Its interval reaches 1.96 "
                        "of its own sds, which is 0.98 true sds, so it covers about 67% of the time. With 40 data "
                        "sets, expect the count to differ from that by some 7 points."
                    ),
                    "(2) Does more data correct the posterior?": (
                        "No. Its width and the slope's error both shrink as 1/√N, so their ratio stays. The bootstrap "
                        "and the jackknife measure the spread in the data, and do not take it from the model."
                    ),
                    "(3) Is the bootstrap a free lunch after all? Try N = 10 with the model right.": (
                        "No. Ten rows say little about their own spread, so the raw intervals are too narrow and miss "
                        "more often than the posterior's. The calibrated ones restore the coverage by being wider than "
                        "the posterior's. That width is the cost of not assuming the model's variance. By N = 100 "
                        "the raw and the calibrated intervals nearly agree."
                    ),
                }
            ),
        ]
    )
    return


if __name__ == "__main__":
    app.run()
