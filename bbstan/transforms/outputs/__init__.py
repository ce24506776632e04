"""Rewrite generated quantities so that every reduction over the observations is a weighted reduction.

Under whole-number weights, the new program computes what the original would on the repeated observations. With the
weights `w` as a last parameter:

    real ate = mean(t + c * x);            real ate = weighted_mean(t + c * x, w);
    for (n in 1:N) if (z[n]) s += y[n];    for (n in 1:N) if (z[n]) s += w[n] * y[n];

The pass is a domain of `analysis.interpreter`. Its abstract value pairs the translated expression with the
observations that the expression holds. An output with no weighted form is reported with the reason.

Read `values` first, then `program`, which runs `statements`, which evaluates `expressions`. `sample_data` decides
which variables hold observations. `totals` and `divisors` make totals in transformed data and counts in the
data follow the weights, and `simulation` corrects the summaries of simulated rows. `units` handles data in long format.
"""
