"""The seam between taking data in and working on it."""
