"""The bias after the fit: the implementations of `FittedBias`."""
