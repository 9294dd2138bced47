# MERT_fast_tiny at the size of micro.yaml.
extends: MERT_fast_tiny

common:
  log_interval: 1
  log_format: json

task:
  precision: fp32
  max_sample_size: 14400
  min_sample_size: 7000

dataset:
  max_tokens: 86400
  validate_interval_updates: 0

model:
  subsampler_channels: 8
  mel_bins: 40
  encoder_embed_dim: 16
  encoder_ffn_embed_dim: 16
  encoder_attention_heads: 2
  final_dim: 8
  rq_codebook_size: 8
  audio_cqt_bins: 14
  heads:
    contrastive: {size: 8, hidden: 16}

optimization:
  max_update: 6

lr_scheduler:
  warmup_updates: 2
