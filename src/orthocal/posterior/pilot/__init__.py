"""The unconstrained pilot fit. This is the only package that selects between the bias solvers."""
