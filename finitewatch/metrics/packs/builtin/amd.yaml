# What all AMD Instinct GPUs count alike.

architectures: [gfx908, gfx90a, gfx942, gfx950]

variables:
  lds_banks_per_cu: 32

metrics:
  lds_bytes:
    unit: bytes
    description: Each cycle without a bank conflict moves 4 bytes through every bank.
    expr: >-
      4 * $lds_banks_per_cu * (SQ_LDS_IDX_ACTIVE - SQ_LDS_BANK_CONFLICT) if $lds_banks_per_cu > 0
      else None
  l1_requests:
    unit: requests
    expr: TCP_TOTAL_CACHE_ACCESSES_sum
  l2_requests:
    unit: requests
    expr: >-
      TCP_TCC_READ_REQ_sum + TCP_TCC_WRITE_REQ_sum + TCP_TCC_ATOMIC_WITH_RET_REQ_sum +
      TCP_TCC_ATOMIC_WITHOUT_RET_REQ_sum

  valu_utilization:
    unit: "%"
    expr: 100 * AVG(SQ_ACTIVE_INST_VALU) / (AVG(GRBM_GUI_ACTIVE) / $num_xcd * $cu_per_gpu)
  salu_utilization:
    unit: "%"
    expr: 100 * AVG(SQ_ACTIVE_INST_SCA) / (AVG(GRBM_GUI_ACTIVE) / $num_xcd * $cu_per_gpu)
  mfma_utilization:
    unit: "%"
    description: Each CU has four matrix units.
    expr: >-
      100 * AVG(SQ_VALU_MFMA_BUSY_CYCLES) / (AVG(GRBM_GUI_ACTIVE) / $num_xcd * $cu_per_gpu * 4)
  active_lanes:
    unit: lanes
    description: Of the 64 in a wave. Divergence lowers it.
    expr: >-
      AVG(SQ_THREAD_CYCLES_VALU) / AVG(SQ_ACTIVE_INST_VALU) if AVG(SQ_ACTIVE_INST_VALU) > 0 else
      None
  ipc:
    unit: instructions/cycle
    expr: AVG(SQ_INSTS) / AVG(SQ_BUSY_CU_CYCLES) if AVG(SQ_BUSY_CU_CYCLES) > 0 else None
  occupancy:
    unit: "%"
    description: Waves in flight, of the most that fit. SQ_WAVE_CYCLES counts in steps of four.
    expr: >-
      100 * 4 * AVG(SQ_WAVE_CYCLES) / (AVG(GRBM_GUI_ACTIVE) / $num_xcd * $cu_per_gpu *
      $max_waves_per_cu)
  wave_waiting:
    unit: "%"
    description: The share of a wave's life spent waiting, mostly for memory.
    expr: 100 * AVG(SQ_WAIT_ANY) / AVG(SQ_WAVE_CYCLES) if AVG(SQ_WAVE_CYCLES) > 0 else None
  l1_hit_rate:
    unit: "%"
    expr: 100 - 100 * AVG(l2_requests) / AVG(l1_requests) if AVG(l1_requests) > 0 else None
  l2_hit_rate:
    unit: "%"
    expr: >-
      100 * AVG(TCC_HIT_sum) / (AVG(TCC_HIT_sum) + AVG(TCC_MISS_sum)) if AVG(TCC_HIT_sum) +
      AVG(TCC_MISS_sum) > 0 else None
  lds_conflict_rate:
    unit: "%"
    description: The share of the LDS's busy cycles lost to bank conflicts.
    expr: >-
      100 * AVG(SQ_LDS_BANK_CONFLICT) / AVG(SQ_LDS_IDX_ACTIVE) if AVG(SQ_LDS_IDX_ACTIVE) > 0 else
      None
