# llama-3.1-70b on 64 x H200 with mindformers@2026.7, planned by loadmaster.
# dp=2 tp=8 pp=4 vpp=2 micro_batch=1 zero=1 sequence_parallel=True recompute=10-layers; 128 sequences of 4096
# tokens a step.
# Replace each FILL_IN, and start `run_mindformer.py --config FILE` on 64 devices with msrun.
# The optimizer's settings, auxiliary losses and checkpoints keep MindFormers' defaults.
run_mode: train
use_legacy: true
use_parallel: true
trainer:
  type: CausalLanguageModelingTrainer
  model_name: "llama-3.1-70b"
runner_config:
  batch_size: 1
  gradient_accumulation_steps: 1
micro_batch_interleave_num: 1
parallel_config:
  data_parallel: 2
  model_parallel: 8
  context_parallel: 1
  pipeline_stage: 4
  expert_parallel: 1
  micro_batch_num: 64
  use_seq_parallel: true
  vocab_emb_dp: false
parallel:
  parallel_mode: 1
  full_batch: false
  dataset_strategy: [[2, 1], [2, 1], [2, 1], [2, 1]]
  enable_alltoall: true
  enable_parallel_optimizer: true
  parallel_optimizer_config:
    gradient_accumulation_shard: false
  pipeline_config:
    pipeline_interleave: true
    pipeline_scheduler: "1f1b"
recompute_config:
  recompute: [[4, 3, 2, 0], [1, 0, 0, 0]]
  select_recompute: false
  mp_comm_recompute: true
model:
  model_config:
    type: LlamaConfig
    num_layers: 80
    hidden_size: 8192
    intermediate_size: 28672
    vocab_size: 128256
    tie_word_embeddings: false
    num_heads: 64
    n_kv_heads: 8
    qkv_has_bias: false
    qkv_concat: true
    rms_norm_eps: 1.0e-05
    theta: 500000.0
    extend_method: LLAMA3
    scaling_factor:
      factor: 8.0
      original_max_position_embeddings: 8192
      low_freq_factor: 1.0
      high_freq_factor: 4.0
    max_position_embedding: 131072
    offset: [[-1, 1, 1, 0], [0, 0, 1, -2]]
    pp_interleave_num: 2
    seq_length: 4096
    input_sliced_sig: true
    compute_dtype: bfloat16
    param_init_type: float32
    use_flash_attention: true
    use_attn_mask_compression: true
    use_ring_attention: false
    fused_rms_norm: true
  arch:
    type: LlamaForCausalLM
context:
  mode: 0
  max_device_memory: "138GB"  # the device's, less its context
runner_wrapper:
  type: MFTrainOneStepCell
  scale_sense: 1.0
  use_clip_grad: true
optimizer:
  type: AdamW
lr_schedule:
  type: CosineWithWarmUpLR
  learning_rate: FILL_IN  # the peak
  total_steps: -1
train_dataset:
  data_loader:
    type: BlendedMegatronDatasetDataLoader
    datasets_type: GPTDataset
    sizes: [244224, 0, 0]
    config:
      seq_length: 4096
      data_path: ["1", FILL_IN]  # a weight, and the prefix of a Megatron .bin and .idx
      split: "1, 0, 0"
      eod_mask_loss: false
      reset_position_ids: false
      reset_attention_mask: false
      create_attention_mask: false
  input_columns: [input_ids, labels, loss_mask, position_ids]
  construct_args_key: [input_ids, labels, loss_mask, position_ids]
  drop_remainder: true
train_dataset_task:
  type: CausalLanguageModelDataset
