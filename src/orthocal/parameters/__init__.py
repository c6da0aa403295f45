"""The parameters' priors, and their standardised coordinates."""
