format: loadmaster.sweep_spec/1
planner: training
fixed:
  model: llama-3.1-8b
  global_batch: 48..64
  tokens: 500B
points: points-1.csv
grid:
  seq_len: {from: 4096, to: 4096, times: 2}
  headroom: [2GiB]
  goodput: {from: 0.9, to: 0.9, step: 0.1}
