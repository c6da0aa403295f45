"""The warnings in `Fit.warnings`."""
