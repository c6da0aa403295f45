"""Parallel, resumable runs of a slow simulator."""
