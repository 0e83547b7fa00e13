"""Evaluate, filter, aggregate. Stages know no socket, file or clock."""
