# A workstation with two unlike GPUs. docs/formats/machines.md lists every key, and `loadmaster detect` writes such a file.
format: loadmaster.machine/1
os: linux
ram: 128GiB
available: 120GiB         # what the system and other programs leave
cores: 16                 # physical cores, not threads
ram_bandwidth: 70GB/s
disk_free: 1.5TB
disk_bandwidth: 6GB/s
gpus:
  - RTX 4090
  - {name: RTX 3090, free: 22GiB}   # it drives the screen too
