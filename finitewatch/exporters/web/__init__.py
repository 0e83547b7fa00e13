"""Renders the daemon's web page. Imports neither `api` nor `prometheus`.

The markup and the routes under /ui are not a public interface.
"""
