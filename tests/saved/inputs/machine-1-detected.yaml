# System  Linux, AMD EPYC 7451 24-Core Processor, 48 cores in 2 sockets
# RAM     240.0 GiB available of 252.0 GiB, 212 GB/s
# Disk    1,397.0 GiB free
# GPU 0   NVIDIA GeForce RTX 4090, 23.5 GiB free of 24.0 GiB, 1,008 GB/s
# GPU 1   NVIDIA GeForce RTX 3060, 8.0 GiB free of 12.0 GiB
# Needs   CUDA_DEVICE_ORDER=PCI_BUS_ID
# Needs   CUDA_VISIBLE_DEVICES=2,0
format: loadmaster.machine/1
os: linux
cpu: AMD EPYC 7451 24-Core Processor
ram_bytes: 270582939648
available_bytes: 257698037760
cores: 48
sockets: 2
ram_bytes_per_s: 212000000000.0
disk_free_bytes: 1500000000000
disk_bytes_per_s:
gpus:
- index: 0
  name: NVIDIA GeForce RTX 4090
  vendor: nvidia
  total_bytes: 25757220864
  free_bytes: 25270681600
  memory_bytes_per_s: 1008000000000.0
  unified: false
  uuid: GPU-aa110000-0000-0000-0000-000000000000
- index: 1
  name: NVIDIA GeForce RTX 3060
  vendor: nvidia
  total_bytes: 12884901888
  free_bytes: 8589934592
  memory_bytes_per_s:
  unified: false
  uuid:
environment:
  CUDA_DEVICE_ORDER: PCI_BUS_ID
  CUDA_VISIBLE_DEVICES: 2,0
warnings:
- GPU 1, NVIDIA GeForce RTX 3060, already has 4.0 GiB of 12.0 GiB in use
