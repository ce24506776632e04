"""stanli, which runs Stan programs in this process with no compiler."""
