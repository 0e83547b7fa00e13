"""A whole capture through the stages, with no daemon."""
