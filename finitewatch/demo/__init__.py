"""A real job to watch, for a first look."""
