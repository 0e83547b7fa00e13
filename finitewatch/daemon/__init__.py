"""The config, and the threads that connect the other packages. Imports any but `cli`."""
