"""The journal of finished runs, and its verification."""
