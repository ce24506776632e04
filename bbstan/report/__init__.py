"""Reports, figures and files, shared by the studies and `compare`. Slow imports are deferred."""

from bbstan.report import figures, files
from bbstan.report.report import Report

__all__ = ["Report", "figures", "files"]
