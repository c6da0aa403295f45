"""The saved fit: its schema, its migrations and its netCDF container."""
