"""Inferring the form of the noise from the pilot fit: its variance function, outliers and autocorrelation."""
