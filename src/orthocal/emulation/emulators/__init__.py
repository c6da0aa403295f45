"""The emulators of one output: for curves on a grid, and for scattered runs."""
