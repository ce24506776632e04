"""Every method on one model, each judged against a reference."""

from bbstan.inference.comparison.result import Comparison
from bbstan.inference.comparison.run import compare

__all__ = ["Comparison", "compare"]
