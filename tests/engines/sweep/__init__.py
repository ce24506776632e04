"""Differential testing of the embedded engine against CmdStan.

A case is a line of Stan in cases/. CmdStan computes many cases from one compile, through a switch in the data. The
embedded engine then computes each case in many forms that must give the same answer. The tests run the lines that
start with `*`, and benchmarks/differential.py runs them all.
"""
