# Bytes on MI100, whose counters later releases of the profiler spell with EA0.

architectures: [gfx908]

variables:
  num_xcd: 1

metrics:
  l1_bytes: {unit: bytes, expr: 64 * l1_requests}
  l2_bytes: {unit: bytes, expr: 64 * l2_requests}
  dram_bytes:
    unit: bytes
    description: >-
      A read is 64 bytes unless counted as 32, and a write is 32 unless counted as 64. FETCH_SIZE
      and WRITE_SIZE are the same in KiB.
    expr: >-
      COALESCE(64 * TCC_EA_RDREQ_sum - 32 * TCC_EA_RDREQ_32B_sum + 32 * TCC_EA_WRREQ_sum + 32 *
      TCC_EA_WRREQ_64B_sum, 64 * TCC_EA0_RDREQ_sum - 32 * TCC_EA0_RDREQ_32B_sum + 32 *
      TCC_EA0_WRREQ_sum + 32 * TCC_EA0_WRREQ_64B_sum, 1024 * (FETCH_SIZE + WRITE_SIZE))
