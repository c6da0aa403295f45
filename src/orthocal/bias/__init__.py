"""The bias: kernels, factorisations and the constrained likelihood."""
