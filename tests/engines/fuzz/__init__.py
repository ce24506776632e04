"""Random Stan programs, checked against an oracle that shares no code with bbstan or stanli.

`grammar.py` generates each program in Stan and in Python. `oracle.py` executes the Python, with complex-step
derivatives. `compare.py` compares an engine's results with the oracle's. benchmarks/control_flow.py runs many seeds.
"""
