"""From a `Target` density to posterior draws. The entry point is `driver.sample_posterior`.

The package knows nothing of calibration: it sees the posterior only through `target.Target`.
"""
