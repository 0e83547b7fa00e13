"""Watches a model that is only served: cheaply in each call, and closely after a bad one."""
