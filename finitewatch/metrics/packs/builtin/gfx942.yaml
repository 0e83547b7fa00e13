# MI300A, MI300X and MI325X.

architectures: [gfx942]

metrics:
  flops_matrix_fp8: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F8}
  flops_matrix_tf32: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_XF32}
  l1_bytes:
    unit: bytes
    description: >-
      A request counts as a line of 128 bytes, as in rocprof-compute. It delivers at most 64, and a
      measured roof counts the bytes delivered. So beside such a roof, a request counts as 64.
    expr: (64 if COALESCE($L1Bw_empirical_peak, 0) > 0 else 128) * l1_requests
  l2_bytes:
    unit: bytes
    description: >-
      A read fetches a line of 128 bytes, and a write carries 64. With these sizes a copy of known
      size comes out right, and with one size for both it does not.
    expr: >-
      128 * TCP_TCC_READ_REQ_sum + 64 * (TCP_TCC_WRITE_REQ_sum + TCP_TCC_ATOMIC_WITH_RET_REQ_sum +
      TCP_TCC_ATOMIC_WITHOUT_RET_REQ_sum)
  dram_bytes:
    unit: bytes
    description: >-
      A read is 64 bytes unless counted as 32, or by TCC_BUBBLE as 128. A write is 32 unless
      counted as 64.
    expr: >-
      COALESCE(64 * TCC_BUBBLE_sum + 64 * TCC_EA0_RDREQ_sum - 32 * TCC_EA0_RDREQ_32B_sum + 32 *
      TCC_EA0_WRREQ_sum + 32 * TCC_EA0_WRREQ_64B_sum, 1024 * (FETCH_SIZE + WRITE_SIZE))
