# What the roofline's quantities give.
#
# These and the other built-in ratios divide means, and do not average quotients. So a long launch
# weighs more than a short one, and the counters may come from different launches.

metrics:
  flop_rate:
    unit: FLOP/s
    expr: 1e9 * AVG(flops) / AVG(duration_ns)
  dram_bandwidth:
    unit: bytes/s
    expr: 1e9 * AVG(dram_bytes) / AVG(duration_ns)
  dram_intensity:
    unit: FLOP/byte
    expr: AVG(flops) / AVG(dram_bytes) if AVG(dram_bytes) > 0 else None
