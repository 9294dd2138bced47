# Learns in minutes on a laptop, on the code path of the large presets.
extends: base

common:
  log_interval: 20

distributed_training:
  distributed_world_size: 1
  nprocs_per_node: 1

task:
  labels: [rq_0, rq_1, rq_2, rq_3]
  max_sample_size: 48000
  min_sample_size: 48000

dataset:
  max_tokens: 384000
  num_workers: 0
  validate_interval_updates: 250

checkpoint:
  save_interval_updates: 1000

model:
  # With a first kernel of 10 samples, a model this small unlearns pitch.
  conv_feature_layers: "[(128,128,16), (128,4,4), (192,10,5)]"
  encoder_layers: 4
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 512
  encoder_attention_heads: 4
  layer_norm_first: true
  conv_pos: 32
  final_dim: 32
  dropout: 0.0
  attention_dropout: 0.0
  mask_prob: 0.3
  mask_length: 1
  skip_nomask: false
  rq_codebook_size: 64
  audio_cqt_bins: 84
  audio_cqt_log: true
  mixture_prob: 0.0

criterion:
  pred_nomask_weight: 1.0
  loss_weights: [0, 20]

optimization:
  max_update: 4000
  lr: [6.0e-4]
  clip_norm: 10.0
  update_freq: [1]

lr_scheduler:
  warmup_updates: 50
