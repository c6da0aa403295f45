"""Locations in the repository."""

from pathlib import Path

TESTS_DIRECTORY = Path(__file__).resolve().parents[1]
PROJECT_DIRECTORY = TESTS_DIRECTORY.parent
