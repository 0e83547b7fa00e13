"""The HTTP application and its JSON routes. May import the other exporters."""
