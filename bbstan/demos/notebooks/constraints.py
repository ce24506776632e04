import marimo

app = marimo.App(width="medium", app_title="Constraints")


@app.cell
def _():
    import marimo as mo
    import numpy as np
    import pandas as pd
    import plotnine as p9
    from scipy.stats import norm

    import bbstan
    from bbstan.demos.lessons import picture
    from bbstan.studies.constrained import exact

    return bbstan, exact, mo, norm, np, p9, pd, picture


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Constraints

    A Gaussian cannot approximate the posterior of a scale σ directly, since it puts mass below zero. So we fit it
    to log σ. Stretching the axis changes a density, and the Jacobian is the correction. Step through a
    variational fit, made with the Jacobian and without it. The example is from AdvancedVI.jl's
    [tutorial on constrained posteriors](https://turinglang.org/AdvancedVI.jl/dev/tutorials/constrained/).

    A fit's **misplaced mass** is its total variation distance from the exact posterior of log σ: the share of its
    probability that would have to move for the two to match. It counts errors in the mean, the sd and the shape.
    """)
    return


@app.cell
def _(mo):
    sample_size = mo.ui.slider(
        steps=[3, 4, 6, 10, 30, 100], value=4, label="n", show_value=True, debounce=True
    )
    steps = mo.ui.slider(
        steps=[0, 1, 2, 3, 5, 10, 30, 100], value=0, label="steps", show_value=True, debounce=True
    )
    algorithm = mo.ui.radio(["natural", "batch-match"], "natural", label="algorithm", inline=True)
    mo.hstack([sample_size, steps, algorithm], wrap=True)
    return algorithm, sample_size, steps


@app.cell
def _(algorithm, bbstan, exact, np, sample_size, steps):
    program = """
    data { int n; vector[n] y; int with_jacobian; }
    parameters { real mu; real log_sigma; }
    transformed parameters { real sigma = exp(log_sigma); }
    model {
      target += lognormal_lpdf(sigma | 0, 3);
      mu ~ normal(0, sigma);
      y ~ normal(mu, sigma);
      if (with_jacobian) target += log_sigma;
    }
    """
    y = np.random.default_rng(4).normal(size=sample_size.value)
    exact_grid = exact.posterior(y)  # by quadrature
    true_mean, true_sd = exact.moments(exact_grid)

    def fit_gaussian(with_jacobian):
        """Return the fit's mean and sd of log σ. The large batch makes each step nearly deterministic."""
        start_mean, start_sd = 0, 0.6
        if steps.value == 0:
            return start_mean, start_sd
        model = bbstan.Model(program, {"y": y, "with_jacobian": with_jacobian})
        result = bbstan.variational(
            model, algorithm.value, seed=1, location=start_mean, scale=start_sd, steps=steps.value, batch=2000
        )
        return result.location[1], np.sqrt(result.covariance[1, 1])

    fits = {"with the Jacobian": fit_gaussian(1), "without it": fit_gaussian(0)}
    return fits, true_mean, true_sd, exact_grid


@app.cell
def _(exact_grid, fits, mo, norm, np, true_mean, true_sd):
    def compute_total_variation(mean, sd):
        """One minus the area that the fitted and exact densities of log σ share."""
        log_sigma = exact_grid["log_sigma"]
        overlap = np.minimum(norm.pdf(log_sigma, mean, sd), exact_grid["log_sigma_density"])
        return 1 - np.trapezoid(overlap, log_sigma)

    statistics = [
        mo.stat(
            f"{compute_total_variation(mean, sd):.0%}",
            f"misplaced mass, {name}",
            f"mean off by {(mean - true_mean) / true_sd:+.2f} exact sds; sd {sd / true_sd:.2f} times the exact sd",
        )
        for name, (mean, sd) in fits.items()
    ]
    mo.hstack(statistics, justify="start", wrap=True)
    return


@app.cell
def _(exact_grid, fits, norm, np, p9, pd, picture, true_mean, true_sd):
    # The axes depend on n alone, so that they stay fixed while the fits move.
    x_limits = (true_mean - 4.5 * true_sd, true_mean + 4.5 * true_sd)
    grid = np.linspace(*x_limits, 300)
    exact_density = np.interp(grid, exact_grid["log_sigma"], exact_grid["log_sigma_density"])
    posterior = pd.DataFrame({"log_sigma": grid, "density": exact_density})
    gaussians = pd.concat(
        pd.DataFrame({"log_sigma": grid, "density": norm.pdf(grid, mean, sd), "fit": name})
        for name, (mean, sd) in fits.items()
    )
    picture(
        p9.ggplot(gaussians, p9.aes("log_sigma", "density"))
        + p9.geom_area(data=posterior, fill="#AAAAAA", position="identity")
        + p9.geom_line(p9.aes(colour="fit", linetype="fit"), size=1.2)
        + p9.scale_colour_manual(["#0072B2", "#D55E00"])
        + p9.coord_cartesian(x_limits, (0, 1.6 * exact_density.max()))
        + p9.labs(x="log σ")
        + p9.theme(figure_size=(8, 3.6), legend_position="bottom", legend_title=p9.element_blank()),
        "The exact posterior of log σ (grey), and the two fits. At step 0 both are the starting Gaussian.",
    )
    return


@app.cell(hide_code=True)
def _(mo):
    mo.vstack(
        [
            mo.md("## Exercises"),
            mo.accordion(
                {
                    "(1) Take 100 steps. Which way does the fit move without the Jacobian, and why?": (
                        "To the left. Leaving out log σ divides the density by σ, which favours small values."
                    ),
                    "(2) Why is a missing Jacobian easy to miss at n = 100?": (
                        "It is worth one observation's factor of 1/σ. That moves log σ by about 1/(2n), while its "
                        "sd is about 1/√(2n), so the shift in sds is about 1/√(2n)."
                    ),
                    "(3) At n = 3, the fit with the Jacobian is still not exact. Would more steps help?": (
                        "No: by 30 steps it has converged. The posterior is skewed and a Gaussian is not, so no "
                        "Gaussian is exact, and which one you get depends on the algorithm. `natural` minimises the "
                        "Kullback-Leibler divergence for μ and log σ jointly, and its mean ends about 0.1 sd low. "
                        "`batch-match` matches gradients instead, and its mean ends about twice as far off. Neither "
                        "minimises the misplaced mass, so an early step can happen to have less of it."
                    ),
                }
            ),
        ]
    )
    return


if __name__ == "__main__":
    app.run()
