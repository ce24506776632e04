"""The weighted model: a log density for any weights on the observations, and the schemes that draw weights."""
