"""The measured inputs and outputs."""
