# Tensor FLOPs from B200 on.

architectures: ["sm_1??", sm_]

metrics:
  flops_matrix_fp4:
    unit: FLOP
    expr: sm__ops_path_tensor_src_fp4_dst_fp32.sum
