"""Integration over the effects of many independent groups at once, from first derivatives alone.

    incidence     finds the coordinates that each term of a log density reads
    nesting       derives the groups and their levels from that incidence
    tree          holds the levels, and defines the density that is integrated
    conditional   fits a Gaussian to each group's effects, given the population parameters
    rules         gives nodes and weights for a standard normal
    integral      sums over the nodes, after mapping them through the fitted Gaussian
    stein         corrects the gradient of that sum by Stein's identities
    state         predicts the fitted Gaussian from the population parameters
    prediction    replaces the fit and half of the sum by such predictions, near the mode
    duplicates    finds the groups that can share one integral
    sampling      draws the effects, and starts from `grid_sampling` where they have heavy tails
    integrator    is the entry point: it batches the points and calls the modules above

Array shapes use these axis names: points (rows of population parameters), sets or nodes (values of all effects at one
point), effects, blocks, groups, and depth (the effects on one path).
"""
