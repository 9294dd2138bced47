# MERT_fast_tiny with a larger encoder, and four times its compute.
extends: MERT_fast_tiny

dataset:
  validate_interval_updates: 300

model:
  subsampler_channels: 128
  encoder_embed_dim: 256
  encoder_ffn_embed_dim: 256
  encoder_attention_heads: 4

optimization:
  max_update: 1800
