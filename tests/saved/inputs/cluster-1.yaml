format: loadmaster.cluster/1
groups:
  - {gpu: H100, count: 32, nic: 200Gbps, price_per_gpu_hour: 2.50}
  - gpu: {base: H100, name: H100-450W, matmul: 620 TFLOP/s, power: 450W}
    count: 16
    gpus_per_node: 4
    scale_up_domain: 4
  - gpu:
      name: Prototype
      visible_memory: 120 GiB
      peak: 1.2 PFLOP/s
      fp8: 2 PFLOP/s
      memory_bandwidth: 4TB/s
      architecture: cdna
      has_bf16: true
    count: 8
    gpus_per_node: 8
    scale_up: 300GB/s
    full_mesh: true
    nic: 50GB/s
