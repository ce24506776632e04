import marimo

app = marimo.App(width="medium", app_title="Height against mass")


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
    # Height against mass

    Both θ = -1 and θ = 1 fit these data perfectly, and the prior makes the right-hand mode a little higher.
    An optimiser that sees both takes the higher one. But probability is area, which is height times width.
    Change the widths, and watch the bootstrap stay at the higher mode when the mass has moved to the other.
    """)
    return


@app.cell
def _(mo):
    left_width = mo.ui.slider(0.02, 0.3, 0.02, 0.2, label="left width", show_value=True, debounce=True)
    right_width = mo.ui.slider(0.02, 0.3, 0.02, 0.04, label="right width", show_value=True, debounce=True)
    height_ratio = mo.ui.slider(
        0.5, 3, 0.25, 1.5, label="right height / left height", show_value=True, debounce=True
    )
    mo.hstack([left_width, right_width, height_ratio], wrap=True)
    return left_width, height_ratio, right_width


@app.cell
def _(bbstan, left_width, height_ratio, np, right_width):
    program = """
    data { int N; vector[N] x; real left; real right; real height_ratio; }
    parameters { real theta; }
    model {
      target += theta > 0 ? log(height_ratio) : 0;
      x ~ normal((theta > 0 ? (theta - 1) / right : (theta + 1) / left) / sqrt(N), 1);
    }
    """
    noise = np.random.default_rng(1).normal(size=40)
    data = {
        "x": noise - noise.mean(),
        "left": left_width.value,
        "right": right_width.value,
        "height_ratio": height_ratio.value,
    }
    model = bbstan.Model(program, data)
    bootstrap_fit = bbstan.bootstrap(model, 200, seed=1, restarts=12)
    multimodal_fit = bbstan.multimodal(model, seed=1)
    return bootstrap_fit, model, multimodal_fit


@app.cell
def _(bootstrap_fit, left_width, height_ratio, mo, multimodal_fit, right_width):
    right_area = height_ratio.value * right_width.value
    mo.hstack(
        [
            mo.stat(f"{right_area / (right_area + left_width.value):.2f}", "true mass on the right"),
            mo.stat(
                f"{(bootstrap_fit.stan_variable('theta') > 0).mean():.2f}",
                "share of bootstrap draws on the right",
            ),
            mo.stat(
                f"{multimodal_fit.probability('theta', 0, float('inf'))[0]:.2f}", "modes reweighted by mass"
            ),
        ],
        wrap=True,
    )
    return


@app.cell
def _(bootstrap_fit, model, np, p9, pd, picture):
    theta = np.linspace(-2, 2, 801)
    curve = pd.DataFrame(
        {"theta": theta, "height": np.exp(model.log_density(theta[:, None]) - model.log_density([-1]))}
    )
    picture(
        p9.ggplot(curve, p9.aes("theta", "height"))
        + p9.geom_area(fill="#AAAAAA", colour="black", position="identity")
        + p9.geom_rug(
            p9.aes("theta"),
            bootstrap_fit.to_pandas(),
            inherit_aes=False,
            colour="#D55E00",
            alpha=0.4,
            length=0.04,
        )
        + p9.labs(x="θ")
        + p9.theme(figure_size=(8, 3.2)),
        "The posterior (grey), and the bootstrap's draws (orange marks).",
    )
    return


@app.cell(hide_code=True)
def _(mo):
    mo.vstack(
        [
            mo.md("## Exercises"),
            mo.accordion(
                {
                    "(1) How wrong can you make the bootstrap?": (
                        "Make the left mode as wide as it goes, the right as narrow, and the height ratio 1.25. The "
                        "right mode holds 8% of the mass, and gets all of the draws."
                    ),
                    "(2) When do the two modes have equal mass?": (
                        "When the ratio of the heights is the left width over the right width. Try widths of 0.2 "
                        "and 0.1 with a ratio of 2."
                    ),
                    "(3) What would an optimiser need to know, besides the height?": (
                        "The curvature at each mode. A Gaussian mode's mass is proportional to its height over the "
                        "square root of its curvature. `multimodal` starts from that and corrects it by sampling."
                    ),
                }
            ),
        ]
    )
    return


if __name__ == "__main__":
    app.run()
