"""From a problem and a model to a log density that is ready to sample."""
