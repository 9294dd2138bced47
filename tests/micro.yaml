# Small enough for an update in some milliseconds, with every source of randomness on.
extends: MERT_95M

common:
  log_interval: 1
  log_format: json

distributed_training:
  distributed_world_size: 1
  nprocs_per_node: 1

task:
  labels: [a, rq_0, b]
  max_sample_size: 9600
  min_sample_size: 6400

dataset:
  max_tokens: 19200
  num_workers: 0
  validate_interval_updates: 0

model:
  conv_feature_layers: "[(8,10,5)] + [(8,3,2)] * 4 + [(8,2,2)] * 2"
  encoder_layers: 3
  encoder_embed_dim: 16
  encoder_ffn_embed_dim: 32
  encoder_attention_heads: 2
  encoder_layerdrop: 0.3
  conv_pos: 8
  conv_pos_groups: 2
  final_dim: 8
  rq_codebook_size: 16
  audio_cqt_bins: 14
  inbatch_noise_augment_len_range: [1000, 3000]

optimization:
  max_update: 8
  lr: [3.0e-3]
  update_freq: [1]

lr_scheduler:
  warmup_updates: 2
