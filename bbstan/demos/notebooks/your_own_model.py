import marimo

app = marimo.App(width="medium", app_title="Your own model")


@app.cell
def _():
    import marimo as mo
    import numpy as np

    from bbstan.demos.verdict_form import render_verdict

    return mo, np, render_verdict


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    # Your own model

    Paste a Stan program and upload its data, as JSON, CSV, Excel or an R dump. A table's columns must have the names
    that the `data` block gives them. Nothing leaves this computer.

    With no upload, the program runs on 300 simulated rows of `x` and `y`, so you can edit the example. Their noise has
    sd |`x`|, and the example assumes a constant sd.
    """)
    return


@app.cell
def _(np):
    example_code = """data {
      int<lower=0> N;
      vector[N] x;
      vector[N] y;
    }
    parameters {
      real a;
      real b;
      real<lower=0> sigma;
    }
    model {
      y ~ normal(a + b * x, sigma);
    }""".replace("\n    ", "\n")
    x, noise = np.random.default_rng(1).normal(size=(2, 300))
    example_data = {"x": x, "y": 1 + 2 * x + x * noise}
    return example_code, example_data


@app.cell
def _(example_code, mo):
    program = mo.ui.text_area(example_code, rows=14, full_width=True, label="Stan program")
    upload = mo.ui.file(label="Upload data")
    # Each label names the command-line option, because error messages refer to it.
    options = mo.ui.dictionary(
        {
            "set": mo.ui.text_area(
                label="`--set`: extra values, one a line, such as K=3", rows=2, full_width=True
            ),
            "design": mo.ui.text_area(
                label="`--design`: matrices to build, one a line, such as X=age + site",
                rows=2,
                full_width=True,
            ),
            "drop_missing": mo.ui.checkbox(label="`--drop-missing`: drop rows with a missing value"),
            "cluster": mo.ui.text(label="`--cluster`: a column that groups dependent rows", full_width=True),
            "outcome": mo.ui.text(label="`--outcome`: the observed variables, with commas", full_width=True),
            "effects": mo.ui.text(
                label="`--effects`: group effects to integrate out, or none", full_width=True
            ),
            "weight_variable": mo.ui.text(
                label="`--weight-variable`: a data vector of weights", full_width=True
            ),
            "paired": mo.ui.dropdown(
                {"yes": True, "no": False},
                label="`--paired`: do the outcomes share their units?",
                full_width=True,
            ),
            "unit": mo.ui.dropdown(
                ["row", "count"], label="`--unit`: what is one observation?", full_width=True
            ),
        }
    )
    run_button = mo.ui.run_button(label="Get the verdict", kind="success")
    mo.vstack(
        [
            program,
            mo.accordion({"Options": mo.vstack(list(options.values()), gap=1)}),
            mo.hstack([upload, run_button], justify="start", wrap=True),
        ]
    )
    return options, program, run_button, upload


@app.cell
def _(example_data, mo, options, program, render_verdict, run_button, upload):
    mo.stop(not run_button.value, mo.md("The verdict will appear here."))
    data_file = (upload.name(), upload.contents()) if upload.value else None
    with mo.status.spinner("Running every method"):
        verdict = render_verdict(program.value, data_file, example_data, options.value)
    mo.output.replace(verdict)
    return


@app.cell(hide_code=True)
def _(mo):
    mo.md("""
    ## How to read the verdict

    The first line is about the posterior's **error bars**: would its estimates vary over new data as its sds say?

    - **adequate**: the data rule out intervals that are materially too narrow.
    - **overconfident**: they are too narrow. Report the bootstrap's or the jackknife's, or correct the model.
    - **inconclusive**: the data cannot tell, usually because the observations are few.

    Then each method's draws are compared with a **reference**: an exact method that passed its diagnostics. A star
    marks a grade that holds only after allowing for Monte Carlo error.

    - **good**: use it in place of the posterior.
    - **rough**: adequate for a first look, but not for a final interval.
    - **bad**: it would mislead you.
    - **robust**: the bootstrap is wider than the posterior, and rightly, because the posterior is overconfident.
    - **none**: the method gave no draws, or there is no reference.

    The table gives each method's largest error over the parameters.

    - **mean shift** is the error in a mean, in posterior sds. 0 is exact.
    - **sd ratio** is the method's sd over the posterior's. 1 is exact.
    - **corr. error** is the error in a rank correlation.
    - **mode error** is the share of draws in the wrong mode.
    """)
    return


if __name__ == "__main__":
    app.run()
