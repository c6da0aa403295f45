"""From a table of runs to a `Model` with a `ModelError`."""
