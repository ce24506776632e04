"""`sample`: exact MCMC.

`selection` gives a hierarchy to the transport sampler of `numerics.transport`, if that suits it within `budget`, and
otherwise to the sampler of `numerics.flow`, which starts from the chains of `pilot`. Other programs get Stan's
No-U-Turn sampler (Hoffman and Gelman, 2014), from a variational fit where that is good. So does a small hierarchy that
is `near_gaussian`.
"""

from bbstan.inference.nuts.initialization import NutsInitialization, find_initialization
from bbstan.inference.nuts.result import NutsDraws
from bbstan.inference.nuts.run import sample, sample_automatically
from bbstan.inference.nuts.sampler import NutsSampler

__all__ = [
    "NutsDraws",
    "NutsInitialization",
    "NutsSampler",
    "find_initialization",
    "sample",
    "sample_automatically",
]
