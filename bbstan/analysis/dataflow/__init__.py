"""The row-dependence domain: which rows of which data does each expression depend on?

`values` defines the abstract values, and `axes` how operations move rows between axes. `expressions` and
`statements` are the domain itself. `frames` holds its result, which `provenance` queries.
"""
