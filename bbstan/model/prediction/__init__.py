"""Simulation of outcomes from a program's own likelihood. Start at `predictor.py`.

`plan` appends the new rows and groups to the data of a `fitted` model, and `checks` verifies that they change no
fitted row's density. Stan computes the arguments of each density (`recorder`). `effects` draws the effects of new
groups, and `outcomes` or `mixtures` the outcomes, from the distributions in `families`.
"""
