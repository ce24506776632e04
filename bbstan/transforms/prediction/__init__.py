"""Programs that output the arguments of a program's densities, for data with further rows.

`inlining` moves the densities out of the program's functions, and `containers` out of vectors such as `log_lik`.
`summaries` restricts means, scales and QR decompositions to the fitted rows, and `recording` writes the program.
"""
