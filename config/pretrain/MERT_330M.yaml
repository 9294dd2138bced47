extends: base

task:
  max_sample_size: 122880
  batch_hours: 5.5
  paper_batch_hours: 5.5

dataset:
  max_tokens: 720000

checkpoint:
  save_interval_updates: 5000

model:
  encoder_layers: 24
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  layer_norm_first: true
  final_dim: 128
  dropout_input: 0.0
  dropout: 0.0
  attention_dropout: 0.0
  encoder_layerdrop: 0.0
  feature_grad_mult: 1.0
  inbatch_noise_augment_len_range: [12000, 36000]

optimization:
  lr: [1.5e-3]
  clip_norm: 1.0
  update_freq: [97]  # what task.batch_hours gives on 8 GPUs
