"""The journal as files on one machine."""
