"""Adapters for simulators outside Python: programs, Dakota drivers and UM-Bridge servers."""
