"""The configuration, and the threads that tie the boxes together."""
