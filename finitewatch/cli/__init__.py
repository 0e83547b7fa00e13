"""The commands, one to a file. Imports any package, and is the only one that prints or exits."""
