"""Checks of a finished fit."""
