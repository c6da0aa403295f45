"""The loss that defines θ: measures, nodes and minima."""
