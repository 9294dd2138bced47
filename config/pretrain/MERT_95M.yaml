extends: base

task:
  max_sample_size: 120000
  batch_hours: 1.5
  paper_batch_hours: 1.5

dataset:
  max_tokens: 1800000

checkpoint:
  save_interval_updates: 25000

model:
  encoder_layers: 12
  encoder_embed_dim: 768
  encoder_ffn_embed_dim: 3072
  encoder_attention_heads: 12
  layer_norm_first: false
  final_dim: 64
  dropout_input: 0.1
  dropout: 0.1
  attention_dropout: 0.1
  encoder_layerdrop: 0.05
  feature_grad_mult: 0.1
  inbatch_noise_augment_len_range: [12000, 24000]

optimization:
  lr: [5.0e-4]
  clip_norm: 10.0
  update_freq: [9]  # what task.batch_hours gives on 8 GPUs
