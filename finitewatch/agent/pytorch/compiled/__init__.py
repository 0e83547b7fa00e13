"""Finds the origin inside `torch.compile`.

Nothing is added to a graph. Each step reads what leaves it, and a call whose results are invalid
is run again, eagerly, on copies of its inputs.
"""
