"""examples/free_lunch.ipynb: its stored outputs, and a fresh run against the closed form."""

import json
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "free_lunch.ipynb"
EXPORT_CELL = """
import json
print(json.dumps(boot_df.assign(x_sum=[sum(m.data["x"]) for m in boot_models]).to_dict("list")))
"""


def assert_outputs_support_text(cells):
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    lines = "".join(output.text for output in outputs if output.get("name") == "stdout").splitlines()
    mcmc_estimate, bootstrap_estimate = (float(line.split()[-1]) for line in lines)
    assert mcmc_estimate == pytest.approx(0.8, abs=3 * np.sqrt(0.8 * 0.2 / 4000))
    assert bootstrap_estimate == 1


def test_stored_outputs_come_from_one_clean_run():
    cells = [cell for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(output.get("name") == "stderr" for cell in cells for output in cell.outputs)
    assert_outputs_support_text(cells)


@pytest.mark.cmdstan
def test_fresh_run_matches_closed_form(tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(EXPORT_CELL))
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert_outputs_support_text(notebook.cells[:-1])

    table = pd.DataFrame(json.loads("".join(output.text for output in notebook.cells[-1].outputs)))
    # The log posterior is log(tau) + c tau - n tau^2 / 2, plus a constant for each sign.
    n, c = 50, table["x_sum"] - 1
    tau = (c + np.sqrt(c**2 + 4 * n)) / (2 * n)
    np.testing.assert_allclose(table["theta_opt"], np.sqrt(tau), atol=1e-5)
    np.testing.assert_allclose(table["lp_pos"] - table["lp_neg"], np.log(4))
    for column in ("lp_hess_pos", "lp_hess_neg"):
        np.testing.assert_allclose(table[column], -2 / tau + 2 * c - 6 * n * tau, rtol=1e-3)
