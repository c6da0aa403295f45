"""The record of a fit, and predictions from it."""
