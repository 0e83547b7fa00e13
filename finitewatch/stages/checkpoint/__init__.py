"""The stored form of the stages' state, and the conversion to and from it."""
