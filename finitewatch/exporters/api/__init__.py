"""The HTTP application and its JSON routes."""
