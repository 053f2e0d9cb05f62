# Eight nodes of H100 with half the usual network. docs/formats/hardware.md lists every key.
format: loadmaster.cluster/1
gpu: H100
count: 64
gpus_per_node: 8
nic: 200Gbps              # for each GPU: four 400 Gb/s cards in a node of eight
price_per_gpu_hour: 2.50
