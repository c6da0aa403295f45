"""Helpers that contain no statistics."""
