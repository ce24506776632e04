"""`+` and `save` restyle and resize a row of plots as they do a single plot."""

import io

import numpy as np
import pandas as pd
import plotnine as p9
import pytest
from matplotlib.image import imread

from bbstan.studies.free_lunch.figures import plot_densities, plot_posterior


def render_pixels(figure, **options):
    """Return the PNG that `save` writes, with shape (height, width, 3)."""
    file = io.BytesIO()
    figure.save(file, format="png", dpi=40, verbose=False, **options)
    return imread(io.BytesIO(file.getvalue()))[..., :3]


@pytest.fixture(params=[plot_posterior, plot_densities])
def figure(request):
    theta = np.linspace(-2, 2, 30)
    density = np.exp(-(theta**2))
    grid = pd.DataFrame(
        {"theta": theta, "lp": -(theta**2), "plotted_density": density, "true_density": density}
    )
    return request.param(grid, grid)


def test_added_theme_applies_to_every_panel_and_leaves_original_unchanged(figure):
    original = render_pixels(figure)
    red_panels = p9.theme(figure_size=(9, 5), panel_background=p9.element_rect(fill="red"))
    pixels = render_pixels(figure + p9.theme_minimal() + red_panels)
    assert pixels.shape[:2] == (5 * 40, 9 * 40)
    is_red = (pixels == [1, 0, 0]).all(axis=2)
    assert all(third.mean() > 0.1 for third in np.array_split(is_red, 3, axis=1))
    np.testing.assert_array_equal(render_pixels(figure), original)


def test_save_applies_width_and_height(figure):
    assert render_pixels(figure, width=25.4, height=12.7, units="cm").shape[:2] == (5 * 40, 10 * 40)
