# Tensor FLOPs from L40 and H100 on.

architectures: [sm_89, "sm_9?", "sm_1??", sm_]

metrics:
  flops_matrix_fp8:
    unit: FLOP
    description: B200 has one counter for fp8, fp6 and the fp4 that runs at their rate.
    expr: >-
      COALESCE(sm__ops_path_tensor_src_fp8.sum, sm__ops_path_tensor_src_fp8_dst_fp16.sum +
      sm__ops_path_tensor_src_fp8_dst_fp32.sum, sm__ops_path_tensor_src_fp4_fp6_fp8_dst_fp16.sum +
      sm__ops_path_tensor_src_fp4_fp6_fp8_dst_fp32.sum)
