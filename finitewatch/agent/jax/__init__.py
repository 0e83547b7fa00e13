"""Watches the jitted functions of a JAX job, and feeds `agent.steps`.

The job's own compiled code is left as it is, so its results do not change. After each call another
small function reads the results, and a bad call is run again one operation at a time.
"""
