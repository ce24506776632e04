"""Adaptive importance sampling from a mixture over the peaks.

loop         the state, and the one loop that samples and checks
stages       the stages that the loop runs, from plain importance sampling to annealing
proposal     the mixture, which `adaptation` refits by EM, `growth` extends and `bulk` relocates
sample       weighted points, which `basins` assigns to modes
checks       whether the weights can be trusted
masses       the mass of each peak
"""
