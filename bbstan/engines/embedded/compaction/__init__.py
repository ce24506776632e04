"""Compaction: a program of many scalar loop iterations, rewritten as a few vector operations for given data.

stanli unrolls loops, and then spends about 60 ns on each scalar operation of each gradient. Capture-recapture,
N-mixture and latent-class programs have up to millions. Most are repeated, since many rows have the same data.

    tracing     runs a section of the MIR once, with symbolic parameters
    library     holds the Stan functions that it calls, and `densities` and `multivariate` the commonest distributions
    branching   adds, for the outputs, conditions and indices that vary, and `generators` adds random numbers
    graph       is the result: each distinct scalar operation, once
    layers      groups its nodes by kind and depth
    emission    writes the layers of a log density as Stan, with one vector operation for each
    evaluation  computes the layers of the outputs with NumPy, for many points at once
    program     loads these, and presents them as the original program

Any form that these do not support raises `NotCompactableError`, and stanli then runs the original.
"""
