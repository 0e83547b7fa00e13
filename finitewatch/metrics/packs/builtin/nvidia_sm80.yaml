# Tensor FLOPs from A100 on.

architectures: ["sm_8?", "sm_9?", "sm_1??", sm_]

metrics:
  flops_matrix_fp64:
    unit: FLOP
    expr: sm__ops_path_tensor_src_fp64.sum
  flops_matrix_tf32:
    unit: FLOP
    expr: sm__ops_path_tensor_src_tf32_dst_fp32.sum
  flops_matrix_bf16:
    unit: FLOP
    expr: sm__ops_path_tensor_src_bf16_dst_fp32.sum
