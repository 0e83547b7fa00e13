# Tensor FLOPs of the chips that count fp6 apart from fp8.

architectures: ["sm_1[1-9]?", sm_]

metrics:
  flops_matrix_fp6:
    unit: FLOP
    expr: >-
      sm__ops_path_tensor_src_fp4_fp6_dst_fp16.sum + sm__ops_path_tensor_src_fp4_fp6_dst_fp32.sum
