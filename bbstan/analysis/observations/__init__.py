"""Which terms are likelihood, and what one observation is.

`classification` has the ordered table of rules that gives each term its role and its rows. The rules themselves
are in `row_rules`, `count_rules` and `prior_rules`. `weight_groups` then lays out the weights, with the help of
`samples`, `row_counts` and `series`. `analysis.program_analysis` runs these steps.
"""
