# The columns that have a built-in meaning, whatever the hardware.

counters:
  duration_ns: {min: 0}
  flops: {min: 0}
  dram_bytes: {min: 0}
  l2_bytes: {min: 0}
  l1_bytes: {min: 0}
  lds_bytes: {min: 0}
  flops_fp64: {min: 0}
  flops_fp32: {min: 0}
  flops_tf32: {min: 0}
  flops_fp16: {min: 0}
  flops_bf16: {min: 0}
  flops_fp8: {min: 0}
  flops_fp6: {min: 0}
  flops_fp4: {min: 0}
  flops_matrix_fp64: {min: 0}
  flops_matrix_fp32: {min: 0}
  flops_matrix_tf32: {min: 0}
  flops_matrix_fp16: {min: 0}
  flops_matrix_bf16: {min: 0}
  flops_matrix_fp8: {min: 0}
  flops_matrix_fp6: {min: 0}
  flops_matrix_fp4: {min: 0}

metrics:
  flops:
    unit: FLOP
    description: The precisions that this launch counted, added up.
    expr: >-
      SUM_PRESENT(flops_fp64, flops_fp32, flops_tf32, flops_fp16, flops_bf16,
      flops_fp8, flops_fp6, flops_fp4,
      flops_matrix_fp64, flops_matrix_fp32, flops_matrix_tf32, flops_matrix_fp16, flops_matrix_bf16,
      flops_matrix_fp8, flops_matrix_fp6, flops_matrix_fp4)
