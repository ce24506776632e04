"""The marginal model: a multilevel program with its group effects integrated out.

In the order in which they run:

    effects         decides which parameters are effects, and caches the result for each model (the entry point)
    grouping        finds the independent groups of a given set of effects
    probe           perturbs the parameters of a program that has one weight per term
    joint           presents the grouped program to `numerics.quadrature`
    integral        holds the integral over the effects, and prepares it in stages
    cost            picks a first rule by its cost alone
    joint_search    finds a start for a nonlinear program
    rough_search    finds a mode and its scale with that rule
    duplicates      then merges the groups that have the same data
    calibration     confirms the modes with the rule that `rule_selection` finds accurate at the points of `pilot`
    acceleration    adds the coarser rule and the surrogate that make many optima cheap
    density         is the weighted marginal density, which `surrogate` accelerates and `reflections` restarts
    variance_scale  gives the surrogate coordinates in which an sd can reach 0
    model           presents the integral as a model; `exact` restricts that to Gaussian effects
    relaxed         does so for effects that sum to zero, through a relaxed program that `constraints` verifies
    weighted        presents it as a weighted model, with one weight per group
"""
