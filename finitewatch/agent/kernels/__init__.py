"""From a profiler's operators and kernels to kernel records, with estimates from shapes."""
