"""Turns profilers' files into kernel records. `formats.py` lists the readers."""
