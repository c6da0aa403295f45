"""Leave-one-out cross-validation without refitting."""
