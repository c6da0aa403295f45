"""Gaussian-process regression for the emulators."""
