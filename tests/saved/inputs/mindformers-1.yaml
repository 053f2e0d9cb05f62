# Llama 3.1 8B on 16 devices, as a file for MindFormers is often written.
seed: 0
run_mode: 'finetune'
use_parallel: True

trainer:
  type: CausalLanguageModelingTrainer
  model_name: 'llama3_1_8b'

runner_config:
  epochs: 2
  batch_size: 1

optimizer:
  type: AdamW
  betas: [0.9, 0.95]
  eps: 1.e-8

parallel:
  parallel_mode: 1  # semi-automatic
  enable_parallel_optimizer: True
  dataset_strategy: [[&dp 2, 1]]
  pipeline_config:
    pipeline_interleave: False

parallel_config:
  data_parallel: *dp
  model_parallel: 2
  pipeline_stage: 4
  micro_batch_num: 32
  use_seq_parallel: True
  vocab_emb_dp: False

recompute_config:
  recompute: [4, 2, 0, 0]
  select_recompute: False

model:
  model_config:
    type: LlamaConfig
    seq_length: 8192
    hidden_size: 4096
    num_layers: 32
    num_heads: 32
    n_kv_heads: 8
    intermediate_size: 14336
    vocab_size: 128256
    rms_norm_eps: 1.0e-5
    theta: 500000
    compute_dtype: "bfloat16"
    param_init_type: "float32"
    use_flash_attention: True
    offset: [0, 1, 1, -2]
  arch:
    type: LlamaForCausalLM
