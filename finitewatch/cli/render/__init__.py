"""Lays out reports for a terminal. Of `cli`, it imports only `terminal`."""
