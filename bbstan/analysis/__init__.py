"""Static analysis of Stan programs: one abstract interpreter and its domains. Nothing here runs Stan."""
