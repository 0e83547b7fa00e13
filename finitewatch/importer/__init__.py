"""Takes profilers' files to the daemon, once each."""
