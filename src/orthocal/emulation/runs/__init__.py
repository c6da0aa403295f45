"""Tables of finished simulator runs."""
