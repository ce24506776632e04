import marimo

app = marimo.App(width="medium", app_title="Not a free lunch")


@app.cell
def _():
    import marimo as mo
    import numpy as np
    import pandas as pd
    import plotnine as p9

    import bbstan
    from bbstan.demos.lessons import picture
    from bbstan.studies.free_lunch import post

    return bbstan, mo, np, p9, pd, picture, post


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Not a free lunch

    The observations are normal with mean θ², so they say nothing about the sign of θ. The posterior probability
    that θ is positive is its prior probability, `prob`. The Bayesian bootstrap reweights the data and reports the
    posterior's mode each time. Does its share of positive modes equal `prob`? The example is from Ryan Giordano's post
    [The Bayesian Bootstrap Is Not a Free Lunch](https://rgiordan.github.io/bayesian_bootstrap/2019/08/11/bayesian_bootstrap.html)
    (2019).

    Here the bootstrap maximises the post's curve over θ, and so has to find the sign. The post's Stan program has only
    τ = θ² as a parameter, and simulates the sign afterwards. `bbstan bootstrap` on that program therefore returns
    `prob`, but only because its optimiser never has to choose the sign.
    """)
    return


@app.cell
def _(mo):
    prob = mo.ui.slider(0.05, 0.95, 0.05, 0.8, label="prob", show_value=True, debounce=True)
    sample_size = mo.ui.slider(
        steps=[5, 10, 20, 50, 100, 200, 500], value=50, label="N", show_value=True, debounce=True
    )
    tau = mo.ui.slider(0, 3, 0.1, 0.4, label="true τ = θ²", show_value=True, debounce=True)
    draws = mo.ui.slider(50, 1000, 50, 200, label="draws", show_value=True, debounce=True)
    weights = mo.ui.radio(["multinomial", "dirichlet"], "multinomial", label="weights", inline=True)
    restarts = mo.ui.radio({"1": 1, "2": 2, "5": 5, "15": 15}, "15", label="restarts", inline=True)
    mo.vstack(
        [
            mo.hstack([prob, sample_size, tau, draws], wrap=True),
            mo.hstack([weights, restarts], justify="start", gap=2, wrap=True),
        ]
    )
    return draws, prob, restarts, sample_size, tau, weights


@app.cell
def _(bbstan, draws, np, post, prob, restarts, sample_size, tau, weights):
    x = tau.value + np.random.default_rng(3).normal(size=sample_size.value)
    data = {"N": len(x), "x": x, "prob": prob.value, "x_sd": 1, "tau_prior_shape": 1, "tau_prior_rate": 1}
    objective = post.signed_objective(data)
    mcmc = bbstan.sample(post.post_model(data), seed=1, warmup=300)
    single_start_fit = bbstan.bootstrap(objective, draws.value, seed=1, weights=weights.value, restarts=1)
    restarted_fit = bbstan.bootstrap(
        objective, draws.value, seed=1, weights=weights.value, restarts=restarts.value
    )
    return restarted_fit, data, single_start_fit, mcmc


@app.cell
def _(restarted_fit, single_start_fit, mcmc, mo, prob, restarts):
    def format_positive_share(fit):
        return f"{(fit.stan_variable('theta') > 0).mean():.2f}"

    mo.hstack(
        [
            mo.stat(f"{prob.value:.2f}", "exact P(θ > 0)"),
            mo.stat(format_positive_share(mcmc), "MCMC"),
            mo.stat(format_positive_share(single_start_fit), "bootstrap, one start"),
            mo.stat(format_positive_share(restarted_fit), f"bootstrap, best of {restarts.value}"),
        ],
        wrap=True,
    )
    return


@app.cell
def _(mo):
    show_post_curve = mo.ui.switch(False, label="Show the post's curve, which is the true density times |θ|")
    mo.hstack([show_post_curve], justify="start")
    return (show_post_curve,)


@app.cell
def _(restarted_fit, data, mcmc, np, p9, pd, picture, post, show_post_curve):
    theta = np.linspace(-1.5, 1.5, 600) * abs(mcmc.stan_variable("theta")).max()
    weighted_model = post.weighted_model(data)

    def compute_curve(row_weights):
        log_density = post.log_posterior(weighted_model.with_data(w=row_weights), theta)
        if not show_post_curve.value:
            log_density -= np.log(abs(theta))  # the Jacobian from log τ to θ, which the post leaves out
        return pd.DataFrame({"theta": theta, "density": post.normalised(log_density) / (theta[1] - theta[0])})

    curves = pd.concat([compute_curve(restarted_fit.weights(b)).assign(b=b) for b in range(10)])
    curve_name = "The post's curve" if show_post_curve.value else "The posterior"
    picture(
        p9.ggplot(curves, p9.aes("theta", "density"))
        + p9.geom_line(p9.aes(group="b"), alpha=0.25)
        + p9.geom_line(data=compute_curve(np.ones(data["N"])), colour="#D55E00", size=1.2)
        + p9.labs(x="θ")
        + p9.theme(figure_size=(8, 3.2)),
        f"{curve_name} (orange), and the same curve under ten sets of bootstrap weights (grey).",
    )
    return


@app.cell(hide_code=True)
def _(mo):
    mo.vstack(
        [
            mo.md("## Exercises"),
            mo.accordion(
                {
                    "(1) Move prob from 0.45 to 0.55. Why does one estimate jump?": (
                        "Reweighting raises or lowers both modes together, so their heights are always in the "
                        "ratio prob to 1 - prob. The best of many starts is then always the same mode, and which one "
                        "flips at 0.5."
                    ),
                    "(2) Does more data help?": (
                        "No. A larger N narrows both modes, but the sign is still unobserved and the ratio of the "
                        "heights is unchanged."
                    ),
                    "(3) With prob = 0.75, two restarts look about right. Is that a cure?": (
                        "No. Two starts both miss the higher mode about a quarter of the time, for any prob above "
                        "0.5. Move prob to 0.95: the estimate stays far below it."
                    ),
                }
            ),
        ]
    )
    return


if __name__ == "__main__":
    app.run()
