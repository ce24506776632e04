"""Static analysis of group effects. It only proposes them: `model.marginal` confirms them by running the program.

`hierarchy` relates parameters through their densities. `candidates` and `unobserved` propose the parameters to
integrate out, and `splitting` splits the densities of those parameters into one term per element. `constraints`
finds the sums that may constrain them.
"""
