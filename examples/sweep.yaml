# Which offer trains Llama 3.1 8B on 500B tokens soonest, and for what? Run: loadmaster sweep examples/sweep.yaml
planner: training
fixed:
  model: llama-3.1-8b
  global_batch: 384..512  # Each cluster takes the batch in this range that suits it.
  tokens: 500B
points: offers.csv
grid:
  seq_len: {from: 8192, to: 32768, times: 4}
