"""The sampling loop, with injected stages, on a standard normal target."""

from dataclasses import replace

import numpy as np
import pytest

import bbstan
from bbstan.inference.multimodal.importance.checks import ChainChecks
from bbstan.inference.multimodal.importance.loop import Stage, create_sampler, create_state, run_sampling_loop
from bbstan.inference.multimodal.search.peaks import Peak


@pytest.fixture(scope="module")
def initial_state():
    model, rng = bbstan.Model("parameters { real x; } model { x ~ std_normal(); }"), np.random.default_rng(0)
    peaks = [Peak(model.mode_search.get_highest_mode(), confirmed=True)]
    return create_state(peaks, create_sampler(model.target, peaks, rng), 100, rng)


def make_stage(leak=0.0, max_points=50_000, **options):
    """Return a stage whose check reports `leak`, and one escaped point that equals it."""
    return Stage(
        lambda state, rng: replace(state, sample=state.sampler.draw_sample(1000, rng)),
        lambda _state, _draws: max_points,
        lambda _sampler, _sample, _rng: ChainChecks(np.array([[leak]]), leak),
        **options,
    )


def run_stages(state, *stages):
    return run_sampling_loop(state, stages, 4000, np.random.default_rng(1))


def test_loop_stops_at_the_first_accepted_stage(initial_state):
    skipped = make_stage(0.2, should_run=lambda _state: False)
    biased = make_stage(0.002, max_bias=0.004)
    state = run_stages(initial_state, make_stage(0.1), skipped, biased, make_stage(0.001), make_stage(0.3))
    assert state.frontier[:, 0].tolist() == [0.1, 0.002, 0.001]
    assert state.failure is None


def test_sample_is_extended_to_the_required_effective_size(initial_state):
    sample = run_stages(initial_state, make_stage()).sample
    assert 4800 <= sample.ess < 6000
    estimate, error = sample.weighted_points.estimate_mean(sample.points[:, 0] ** 2)
    assert abs(estimate - 1) < 4 * error


def test_last_failure_is_returned_if_no_stage_is_accepted(initial_state):
    state = run_stages(initial_state, make_stage(0.1), make_stage(max_points=1500))
    assert (state.failure.code, len(state.sample)) == ("multimodal.ess", 1500)


def test_padding_is_added_to_an_accepted_sample(initial_state):
    state = run_stages(initial_state, make_stage(get_padding=lambda state: 20_000 - len(state.sample)))
    assert len(state.sample) == 20_000
