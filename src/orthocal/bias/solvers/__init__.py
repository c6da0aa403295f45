"""The linear algebra of the bias during inference: the implementations of `BiasSolver`."""
