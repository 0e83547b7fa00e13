"""Roofline points, their picture, and the measuring of roofs."""
