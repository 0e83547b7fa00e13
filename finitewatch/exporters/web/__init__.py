"""The daemon's page for people. Its markup and its routes under /ui are no interface."""
