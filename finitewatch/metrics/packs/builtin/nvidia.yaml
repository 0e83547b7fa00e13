# Nsight Compute's metrics, in base units: nanoseconds, bytes, and amounts per second.
#
# A fused multiply-add is two operations. A half-precision instruction works on a pair, as Nsight
# Compute 2025.3 counts it; older tools give half of that. A standard report has only instructions
# per cycle, which are multiplied out. Tensor instructions differ in size by a factor of 64, so only
# the `ops_path` counters give tensor FLOPs.
#
# Precisions that only later chips have are in packs of their own, or older chips would seem to have
# left them uncounted. `sm_` is an NVIDIA GPU that has not said which it is.

architectures: ["sm_*"]

metrics:
  duration_ns:
    unit: ns
    expr: >-
      COALESCE(gpu__time_duration.sum, 1e9 * sm__cycles_elapsed.avg /
      sm__cycles_elapsed.avg.per_second, gpu__time_active.sum)
  sm_clock:
    unit: Hz
    expr: >-
      COALESCE(smsp__cycles_elapsed.avg.per_second, sm__cycles_elapsed.avg.per_second,
      gpc__cycles_elapsed.avg.per_second)

  flops_fp64:
    unit: FLOP
    expr: >-
      COALESCE(smsp__sass_thread_inst_executed_op_dadd_pred_on.sum +
      smsp__sass_thread_inst_executed_op_dmul_pred_on.sum + 2 *
      smsp__sass_thread_inst_executed_op_dfma_pred_on.sum,
      sm__sass_thread_inst_executed_op_dadd_pred_on.sum +
      sm__sass_thread_inst_executed_op_dmul_pred_on.sum + 2 *
      sm__sass_thread_inst_executed_op_dfma_pred_on.sum,
      (smsp__sass_thread_inst_executed_op_dadd_pred_on.sum.per_cycle_elapsed +
      smsp__sass_thread_inst_executed_op_dmul_pred_on.sum.per_cycle_elapsed + 2 *
      smsp__sass_thread_inst_executed_op_dfma_pred_on.sum.per_cycle_elapsed) * sm_clock *
      duration_ns / 1e9)
  flops_fp32:
    unit: FLOP
    description: The packed instructions are those of B200, and count as a pair each.
    expr: >-
      COALESCE(smsp__sass_thread_inst_executed_op_fadd_pred_on.sum +
      smsp__sass_thread_inst_executed_op_fmul_pred_on.sum + 2 *
      smsp__sass_thread_inst_executed_op_ffma_pred_on.sum,
      sm__sass_thread_inst_executed_op_fadd_pred_on.sum +
      sm__sass_thread_inst_executed_op_fmul_pred_on.sum + 2 *
      sm__sass_thread_inst_executed_op_ffma_pred_on.sum,
      (smsp__sass_thread_inst_executed_op_fadd_pred_on.sum.per_cycle_elapsed +
      smsp__sass_thread_inst_executed_op_fmul_pred_on.sum.per_cycle_elapsed + 2 *
      smsp__sass_thread_inst_executed_op_ffma_pred_on.sum.per_cycle_elapsed) * sm_clock *
      duration_ns / 1e9) + COALESCE(2 * smsp__sass_thread_inst_executed_op_fadd2_pred_on.sum + 2 *
      smsp__sass_thread_inst_executed_op_fmul2_pred_on.sum + 4 *
      smsp__sass_thread_inst_executed_op_ffma2_pred_on.sum, 0)
  flops_fp16:
    unit: FLOP
    expr: >-
      COALESCE(2 * smsp__sass_thread_inst_executed_op_hadd_pred_on.sum + 2 *
      smsp__sass_thread_inst_executed_op_hmul_pred_on.sum + 4 *
      smsp__sass_thread_inst_executed_op_hfma_pred_on.sum, 2 *
      sm__sass_thread_inst_executed_op_hadd_pred_on.sum + 2 *
      sm__sass_thread_inst_executed_op_hmul_pred_on.sum + 4 *
      sm__sass_thread_inst_executed_op_hfma_pred_on.sum, (2 *
      smsp__sass_thread_inst_executed_op_hadd_pred_on.sum.per_cycle_elapsed + 2 *
      smsp__sass_thread_inst_executed_op_hmul_pred_on.sum.per_cycle_elapsed + 4 *
      smsp__sass_thread_inst_executed_op_hfma_pred_on.sum.per_cycle_elapsed) * sm_clock *
      duration_ns / 1e9)
  flops_matrix_fp16:
    unit: FLOP
    expr: >-
      COALESCE(sm__ops_path_tensor_src_fp16.sum, sm__ops_path_tensor_src_fp16_dst_fp16.sum +
      sm__ops_path_tensor_src_fp16_dst_fp32.sum, sm__ops_path_tensor_src_fp16_dst_fp16.sum +
      sm__ops_path_tensor_src_fp16_bf16_tf32_dst_fp32.sum)
  tensor_instructions:
    unit: instructions
    expr: sm__inst_executed_pipe_tensor.sum

  dram_bytes:
    unit: bytes
    expr: >-
      COALESCE(dram__bytes.sum, dram__bytes_read.sum + dram__bytes_write.sum,
      dram__bytes_op_read.sum + dram__bytes_op_write.sum, dram__bytes.sum.per_second * duration_ns
      / 1e9, 32 * dram__sectors.sum, 32 * (dram__sectors_read.sum + dram__sectors_write.sum))
  l2_bytes:
    unit: bytes
    expr: COALESCE(lts__t_bytes.sum, 32 * lts__t_sectors.sum)
  l1_bytes:
    unit: bytes
    expr: COALESCE(l1tex__t_bytes.sum, 32 * l1tex__t_sectors.sum)

  sm_throughput:
    unit: "%"
    expr: AVG(sm__throughput.avg.pct_of_peak_sustained_elapsed)
  memory_throughput:
    unit: "%"
    expr: AVG(gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed)
  dram_throughput:
    unit: "%"
    expr: >-
      COALESCE(gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed,
      dram__throughput.avg.pct_of_peak_sustained_elapsed)
  tensor_utilization:
    unit: "%"
    expr: AVG(sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed)
  occupancy:
    unit: "%"
    expr: AVG(sm__warps_active.avg.pct_of_peak_sustained_active)
  ipc:
    unit: instructions/cycle
    expr: AVG(sm__inst_executed.avg.per_cycle_active)
  active_lanes:
    unit: lanes
    expr: AVG(smsp__thread_inst_executed_per_inst_executed.ratio)
  l1_hit_rate:
    unit: "%"
    expr: AVG(l1tex__t_sector_hit_rate.pct)
  l2_hit_rate:
    unit: "%"
    expr: AVG(lts__t_sector_hit_rate.pct)
  registers_per_thread:
    unit: registers
    expr: AVG(launch__registers_per_thread)
