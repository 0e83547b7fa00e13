"""Decides which invalid values are damage. docs/incidents.md has the rules."""
