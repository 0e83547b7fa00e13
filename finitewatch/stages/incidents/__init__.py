"""Decides which evidence is an incident, and where it began. `detect.py` lists the rules."""
