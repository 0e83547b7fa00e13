# FLOPs and bytes for AMD Instinct MI200 (MI210, MI250, MI250X).
#
# A vector instruction counts as all 64 lanes of its wave, active or not, and a fused multiply-add
# as two operations. The matrix counters count in steps of 512 operations. Integer work is no FLOP.

architectures: [gfx90a]

variables:
  lds_banks_per_cu: 32

metrics:
  flops_fp16:
    unit: FLOP
    expr: >-
      64 * (SQ_INSTS_VALU_ADD_F16 + SQ_INSTS_VALU_MUL_F16 + SQ_INSTS_VALU_TRANS_F16
      + 2 * SQ_INSTS_VALU_FMA_F16)
  flops_fp32:
    unit: FLOP
    expr: >-
      64 * (SQ_INSTS_VALU_ADD_F32 + SQ_INSTS_VALU_MUL_F32 + SQ_INSTS_VALU_TRANS_F32
      + 2 * SQ_INSTS_VALU_FMA_F32)
  flops_fp64:
    unit: FLOP
    expr: >-
      64 * (SQ_INSTS_VALU_ADD_F64 + SQ_INSTS_VALU_MUL_F64 + SQ_INSTS_VALU_TRANS_F64
      + 2 * SQ_INSTS_VALU_FMA_F64)
  flops_matrix_fp16: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F16}
  flops_matrix_bf16: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_BF16}
  flops_matrix_fp32: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F32}
  flops_matrix_fp64: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F64}

  lds_bytes:
    unit: bytes
    description: Each cycle without a bank conflict moves 4 bytes through every bank.
    expr: 4 * $lds_banks_per_cu * (SQ_LDS_IDX_ACTIVE - SQ_LDS_BANK_CONFLICT)
  l1_bytes:
    unit: bytes
    expr: 64 * TCP_TOTAL_CACHE_ACCESSES_sum
  l2_bytes:
    unit: bytes
    expr: >-
      64 * (TCP_TCC_READ_REQ_sum + TCP_TCC_WRITE_REQ_sum
      + TCP_TCC_ATOMIC_WITH_RET_REQ_sum + TCP_TCC_ATOMIC_WITHOUT_RET_REQ_sum)
  dram_bytes:
    unit: bytes
    description: A read is 64 bytes unless counted as 32, and a write is 32 unless counted as 64.
    expr: >-
      64 * TCC_EA_RDREQ_sum - 32 * TCC_EA_RDREQ_32B_sum
      + 32 * TCC_EA_WRREQ_sum + 32 * TCC_EA_WRREQ_64B_sum
