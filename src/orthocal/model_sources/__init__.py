"""The ways to obtain a `Model`: calling a function, emulating a run table, or running a simulator on a budget."""
