"""Each engine's sampler takes the same settings and returns unconstrained draws."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from engines.test_conformance import PROGRAM, Y

import bbstan
from bbstan.engines.sampling import NutsSettings

VARIANCES = np.array([0.25, 0.4, 1, 1, 1, 1, 1, 1])


@pytest.fixture(scope="module", params=["embedded", pytest.param("cmdstan", marks=pytest.mark.cmdstan)])
def model(request):
    return bbstan.Model(PROGRAM, {"y": Y}, request.param, seed=1)


def run_sampler(model, **changes):
    settings = {"chains": 2, "draws": 30, "warmup": 0, "seed": 1, "adapt_delta": 0.8, "max_treedepth": 10}
    return model.loaded.sample(NutsSettings(**settings | changes, starts=np.zeros((2, 8))))


@pytest.mark.parametrize("metric", [VARIANCES, np.diag(VARIANCES) + 0.01])
@pytest.mark.parametrize("warmup", [0, 19])
def test_short_warmup_preserves_initial_metric(model, metric, warmup):
    chains = run_sampler(model, inverse_metric=metric, step_size=0.5, warmup=warmup)
    np.testing.assert_allclose(chains.inverse_metrics, [metric, metric])
    assert (chains.statistics["stepsize__"] == 0.5).all() == (warmup == 0)
    np.testing.assert_allclose(model.log_density(chains.points[1]), chains.statistics["lp__"][1])


def test_long_warmup_estimates_variances(model):
    ratios = run_sampler(model, warmup=500).inverse_metrics / VARIANCES
    assert (np.abs(np.log(ratios)) < np.log(2)).all()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_the_embedded_sampler(number):
    script = """
import signal, sys, numpy as np, bbstan
from bbstan.engines.sampling import NutsSettings
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda number, _frame: sys.exit(128 + number))
loaded = bbstan.Model("parameters { vector[50] x; } model { x ~ std_normal(); }").loaded
print(flush=True)
starts = np.zeros((2, 50))
settings = dict(chains=2, draws=1, warmup=10**9, seed=1)
loaded.sample(NutsSettings(**settings, adapt_delta=0.8, max_treedepth=10, starts=starts))
"""
    child = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
    try:
        child.stdout.readline()
        time.sleep(0.5)
        child.send_signal(number)
        assert child.wait(30) == 128 + number
    finally:
        child.kill()
        child.communicate()
