"""The calibration of robust intervals for leverage and for the effective degrees of freedom."""
