# Every key as people type it.
os: windows
cpu: Ryzen 9 7950X
ram: 128GiB
available: 120GiB
cores: 16
sockets: 1
ram_bandwidth: 70GB/s
disk_free: 1.5TB
disk_bandwidth: 6GB/s
gpus:
  - 2x RTX 4090
  - {name: Prototype, vendor: nvidia, memory: 48GB, free: 40GB, memory_bandwidth: 800GB/s, unified: no, count: 1, index: 3}
environment: {CUDA_DEVICE_ORDER: PCI_BUS_ID}
