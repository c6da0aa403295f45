"""Models that are evaluated in this process: functions and formulas."""
