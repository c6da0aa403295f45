"""Replacing censored rows by Gaussian pseudo-observations, by expectation propagation in the pilot fit."""
