"""The reader for the traces of PyTorch's profiler."""
