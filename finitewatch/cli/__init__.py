"""The commands, one per file. Imports any package. No other package prints or exits."""
