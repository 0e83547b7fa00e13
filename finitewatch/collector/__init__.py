"""Receives, checks, journals and answers messages. Imports `journal` and `protocol`."""
