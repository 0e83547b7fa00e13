# FLOPs on AMD Instinct GPUs from MI200 on. MI100 has no counters for them.
#
# A vector instruction counts as all 64 lanes of its wave, active or not, and a fused multiply-add
# as two operations. The matrix counters count in steps of 512 operations. Integer work is no FLOP.

architectures: [gfx90a, gfx942, gfx950]

metrics:
  flops_fp16:
    unit: FLOP
    expr: >-
      64 * (SQ_INSTS_VALU_ADD_F16 + SQ_INSTS_VALU_MUL_F16 + SQ_INSTS_VALU_TRANS_F16 + 2 *
      SQ_INSTS_VALU_FMA_F16)
  flops_fp32:
    unit: FLOP
    expr: >-
      64 * (SQ_INSTS_VALU_ADD_F32 + SQ_INSTS_VALU_MUL_F32 + SQ_INSTS_VALU_TRANS_F32 + 2 *
      SQ_INSTS_VALU_FMA_F32)
  flops_fp64:
    unit: FLOP
    expr: >-
      64 * (SQ_INSTS_VALU_ADD_F64 + SQ_INSTS_VALU_MUL_F64 + SQ_INSTS_VALU_TRANS_F64 + 2 *
      SQ_INSTS_VALU_FMA_F64)
  flops_matrix_fp16: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F16}
  flops_matrix_bf16: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_BF16}
  flops_matrix_fp32: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F32}
  flops_matrix_fp64: {unit: FLOP, expr: 512 * SQ_INSTS_VALU_MFMA_MOPS_F64}
