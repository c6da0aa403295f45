"""Selecting simulator runs: budgets, sequential designs and `design`."""
