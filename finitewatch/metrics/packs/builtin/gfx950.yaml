# MI350X and MI355X.

architectures: [gfx950]

variables:
  lds_banks_per_cu: 64

metrics:
  flops_matrix_fp8: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F8}
  flops_matrix_fp4:
    unit: FLOP
    description: One counter holds fp6 and fp4, which have the same peak.
    expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F6F4
  l1_bytes:
    unit: bytes
    description: >-
      A request counts as a line of 128 bytes, as in rocprof-compute. It delivers at most 64, and a
      measured roof counts the bytes delivered. So beside such a roof, a request counts as 64.
    expr: (64 if COALESCE($L1Bw_empirical_peak, 0) > 0 else 128) * l1_requests
  lds_bytes:
    unit: bytes
    description: There are 64 banks, although older profilers write 32 into sysinfo.csv.
    expr: 4 * 64 * (SQ_LDS_IDX_ACTIVE - SQ_LDS_BANK_CONFLICT)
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
      Reads are counted by size. Early captures count only those of 32 bytes apart, and the rest are
      taken as whole lines of 128, which is right for a copy of known size. TCC_BUBBLE reads 0
      here, so the rule for gfx942 would halve them.
    expr: >-
      COALESCE(64 * TCC_EA0_RDREQ_64B_sum + 128 * TCC_EA0_RDREQ_128B_sum,
      128 * (TCC_EA0_RDREQ_sum - TCC_EA0_RDREQ_32B_sum))
      + 32 * TCC_EA0_RDREQ_32B_sum + 32 * TCC_EA0_WRREQ_sum + 32 * TCC_EA0_WRREQ_64B_sum
