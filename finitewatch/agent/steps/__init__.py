"""Splits a training loop into steps, and finds the tensor at which each fault began.

Imports `census` and `protocol`, and no framework. The terms, from small to large:

- A probe is the NaN and Inf count of one tensor.
- A pass is one call of an outermost module, with everything up to the next such call.
- A turn is one iteration of the training loop. Its step number may be set by the job.
- A fault is a run of consecutive bad turns. Its origin is the first unexpected invalid tensor.
"""
