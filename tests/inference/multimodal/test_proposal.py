import numpy as np
import pytest
from scipy import stats

from bbstan.inference.multimodal.importance.proposal import ModeProposal, Proposal
from bbstan.inference.multimodal.search.peaks import estimate_unseen_mass
from bbstan.numerics.mixture import StudentT


def test_component_density_is_a_mixture_of_two_student_ts():
    scale, centre = np.array([[2.0, 0.5], [-1.0, 0.1]]), np.array([1.0, -3.0])
    points = 10 * np.random.default_rng(0).normal(size=(50, 2))
    body, tail = (stats.multivariate_t(centre, scale @ scale.T, df).pdf(points) for df in (8, 2))
    assert StudentT(centre, scale, 8).compute_log_density(points) == pytest.approx(
        np.log(0.9 * body + 0.1 * tail)
    )


def test_proposal_draws_match_its_density():
    components = [
        StudentT.from_gaussian(np.array([centre]), np.array([[scale]]))
        for centre, scale in ((-2, 1), (0, 0.2), (3, 2))
    ]
    proposal = Proposal(
        [ModeProposal.from_components(components[:2]), ModeProposal.from_components(components[2:])],
        np.array([0.4, 0.6]),
    )
    points, _ = proposal.mixture.draw_points(100_000, np.random.default_rng(0))
    ratios = stats.norm.pdf(points[:, 0], 1, 2) / np.exp(proposal.compute_log_density(points))
    assert ratios.mean() == pytest.approx(1, abs=4 * ratios.std() / 100_000**0.5)


def test_unseen_mass_estimates_the_missed_mass():
    rng = np.random.default_rng(0)
    masses, hits = rng.dirichlet(np.ones(2000)), rng.poisson(3, 2000)
    missed = masses[hits == 0].sum()
    assert missed / 2 < estimate_unseen_mass(hits[hits > 0], masses[hits > 0]) < 3 * missed
