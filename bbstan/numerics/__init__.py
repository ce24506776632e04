"""Algorithms on a `Target`: optimisers, Gaussians, quadrature and importance sampling. None of them depends on Stan."""
