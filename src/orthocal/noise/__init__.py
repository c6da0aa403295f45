"""Models of the measurement noise."""
