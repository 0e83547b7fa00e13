# Dense peaks of one device as a process sees it, in FLOPs and bytes per second. A precision whose
# peak was not found is left out. Libraries reach about 80% of these; `finitewatch ceilings` measures.
#
# NVIDIA's figures are second-hand copies of its data sheets. Sources for the B200 disagree by up to 8%.
#   a  hmc-tech.com/gpu/nvidia-t4-vs-nvidia-v100-sxm
#   b  huggingface.co/RajBhope/gpu-runtime-predictor, gpu_catalog.json
#   c  glennklockwood.com/garden/processors/
#   d  thundercompute.com/blog/nvidia-a100-specs-full-guide
#   e  techpowerup.com/gpu-specs/a100-sxm4-40-gb.c3506
#   f  github.com/stas00/ml-engineering at 744d01e, compute/accelerator/README.md
#   g  archive-lib.hpctech.co.jp/gpuproduct/nvidia-h100.html
#   h  itkb.uw.cz/2026/06/nvidia-h200-vs-b300-precisions-cores.html
#   i  zdszero.github.io/Computer/Artificial_Intelligence/Hardware.html
#   j  itcreations.com/nvidia-gpu/nvidia-l40s-gpu-accelerator
#
# AMD's are operations per clock and CU, times CUs, times the peak clock. MI200's fp32 is that of
# packed instructions, and the vector rates of MI350X and MI355X assume those of MI300 per clock.
#   k  rocm.docs.amd.com, the pages on the MI100, MI250 and MI300 microarchitectures
#   l  rocm.docs.amd.com, "AMD GPU specifications", for the CUs
#   m  github.com/ROCm/rocm-blogs at 74cb987, blogs/software-tools-optimization/matrix-cores-cdna
#   n  docs.vultr.com/inference-cookbook/rocm/getting-started/hardware-requirements
#   o  tomshardware.com and wccftech.com on the MI350 series, for clocks and bandwidth
# The chip ids are from rocprofiler-compute's mi_gpu_spec.yaml.

gpus:
  V100 SXM:
    names: [V100-SXM2-16GB, V100-SXM2-32GB]
    source: a, b
    bandwidth: {dram: 900e9}
    compute: {fp64: 7.8e12, fp32: 15.7e12, fp16: 31.3e12, matrix_fp16: 125e12}
  T4:
    source: a, b
    bandwidth: {dram: 320e9}
    compute: {fp64: 0.25e12, fp32: 8.1e12, fp16: 16.3e12, matrix_fp16: 65e12}
  A100 40GB:
    names: [A100-SXM4-40GB, A100-PCIE-40GB]
    source: c, d, e
    bandwidth: {dram: 1555e9}
    compute: {fp64: 9.7e12, matrix_fp64: 19.5e12, fp32: 19.5e12, fp16: 78e12, matrix_tf32: 156e12,
      matrix_fp16: 312e12, matrix_bf16: 312e12}
  A100 80GB SXM:
    names: [A100-SXM4-80GB]
    source: c, d, f
    bandwidth: {dram: 2039e9}
    compute: {fp64: 9.7e12, matrix_fp64: 19.5e12, fp32: 19.5e12, fp16: 78e12, matrix_tf32: 156e12,
      matrix_fp16: 312e12, matrix_bf16: 312e12}
  A100 80GB PCIe:
    source: c, d, f
    bandwidth: {dram: 1935e9}
    compute: {fp64: 9.7e12, matrix_fp64: 19.5e12, fp32: 19.5e12, fp16: 78e12, matrix_tf32: 156e12,
      matrix_fp16: 312e12, matrix_bf16: 312e12}
  H100 SXM:
    names: [H100 80GB HBM3, H100 SXM5 80GB]
    source: c, f, g
    bandwidth: {dram: 3350e9}
    compute: {fp64: 33.5e12, matrix_fp64: 66.9e12, fp32: 66.9e12, fp16: 133.8e12,
      matrix_tf32: 494.7e12, matrix_fp16: 989.4e12, matrix_bf16: 989.4e12,
      matrix_fp8: 1978.9e12}
  H100 PCIe:
    source: f, g
    bandwidth: {dram: 2000e9}
    compute: {fp64: 26e12, matrix_fp64: 51e12, fp32: 51e12, matrix_tf32: 378e12,
      matrix_fp16: 756e12, matrix_bf16: 756e12, matrix_fp8: 1513e12}
  H200 SXM:
    names: [H200]
    source: f, h
    bandwidth: {dram: 4800e9}
    compute: {fp64: 34e12, matrix_fp64: 67e12, fp32: 67e12, matrix_tf32: 494.5e12,
      matrix_fp16: 989e12, matrix_bf16: 989e12, matrix_fp8: 1979e12}
  B200:
    source: c, f, i
    bandwidth: {dram: 7700e9}
    compute: {fp64: 37e12, matrix_fp64: 37e12, fp32: 75e12, matrix_tf32: 1100e12,
      matrix_fp16: 2250e12, matrix_bf16: 2250e12, matrix_fp8: 4500e12, matrix_fp4: 9000e12}
  L40S:
    source: f, j
    bandwidth: {dram: 864e9}
    compute: {fp64: 1.4e12, fp32: 91.6e12, fp16: 91.6e12, matrix_tf32: 183e12,
      matrix_fp16: 362e12, matrix_bf16: 362e12, matrix_fp8: 733e12}

  MI100:
    chip_ids: [29580]
    cu_per_gpu: 120
    source: k
    bandwidth: {dram: 1228.8e9}
    compute: {fp64: 11.5e12, fp32: 23.1e12, matrix_fp32: 46.1e12, matrix_fp16: 184.6e12,
      matrix_bf16: 92.3e12}
  MI250X die:
    names: [MI250X, MI250X/MI250, MI200]
    chip_ids: [29704, 29708]
    cu_per_gpu: 110
    source: k, l
    bandwidth: {dram: 1638.4e9}
    compute: {fp64: 23.9e12, fp32: 47.9e12, matrix_fp64: 47.9e12, matrix_fp32: 47.9e12,
      matrix_fp16: 191.5e12, matrix_bf16: 191.5e12}
  MI210 or MI250 die:
    names: [MI210, MI250, MI250X/MI250, MI200]
    chip_ids: [29711, 29708]
    cu_per_gpu: 104
    source: k, l
    bandwidth: {dram: 1638.4e9}
    compute: {fp64: 22.6e12, fp32: 45.3e12, matrix_fp64: 45.3e12, matrix_fp32: 45.3e12,
      matrix_fp16: 181e12, matrix_bf16: 181e12}
  MI300A:
    names: [MI300A_A1]
    chip_ids: [29856, 29876]
    cu_per_gpu: 228
    source: k, l
    bandwidth: {dram: 5300e9}
    compute: {fp64: 61.3e12, fp32: 122.6e12, matrix_fp64: 122.6e12, matrix_fp32: 122.6e12,
      matrix_tf32: 490.3e12, matrix_fp16: 980.6e12, matrix_bf16: 980.6e12,
      matrix_fp8: 1961.2e12}
  MI300X:
    names: [MI300X_A1, MI300X VF]
    chip_ids: [29857, 29877]
    cu_per_gpu: 304
    source: k
    bandwidth: {dram: 5300e9}
    compute: {fp64: 81.7e12, fp32: 163.4e12, matrix_fp64: 163.4e12, matrix_fp32: 163.4e12,
      matrix_tf32: 653.7e12, matrix_fp16: 1307.4e12, matrix_bf16: 1307.4e12,
      matrix_fp8: 2614.9e12}
  MI325X:
    chip_ids: [29861, 29881]
    cu_per_gpu: 304
    source: k, m, n
    bandwidth: {dram: 6000e9}
    compute: {fp64: 81.7e12, fp32: 163.4e12, matrix_fp64: 163.4e12, matrix_fp32: 163.4e12,
      matrix_tf32: 653.7e12, matrix_fp16: 1307.4e12, matrix_bf16: 1307.4e12,
      matrix_fp8: 2614.9e12}
  MI350X:
    chip_ids: [30112, 30128]
    cu_per_gpu: 256
    source: l, m, o
    bandwidth: {dram: 8000e9}
    compute: {fp64: 72.1e12, fp32: 144.2e12, matrix_fp64: 72.1e12, matrix_fp32: 144.2e12,
      matrix_fp16: 2306.9e12, matrix_bf16: 2306.9e12, matrix_fp8: 4613.7e12,
      matrix_fp6: 9227.5e12, matrix_fp4: 9227.5e12}
  MI355X:
    chip_ids: [30115, 30131]
    cu_per_gpu: 256
    source: l, m, o
    bandwidth: {dram: 8000e9}
    compute: {fp64: 78.6e12, fp32: 157.3e12, matrix_fp64: 78.6e12, matrix_fp32: 157.3e12,
      matrix_fp16: 2516.6e12, matrix_bf16: 2516.6e12, matrix_fp8: 5033.2e12,
      matrix_fp6: 10066.3e12, matrix_fp4: 10066.3e12}
