# MERT_fast at the size of micro.yaml, with masked prediction alone. songs.yaml adds the rest.
extends: MERT_fast_tiny

common:
  log_interval: 1
  log_format: json

task:
  precision: fp32
  labels: [melrvq_0, melrvq_1]
  max_sample_size: 14400
  min_sample_size: 7000
  crop_level_db: null
  random_gain_db: [0, 0]
  random_eq_db: 0
  low_pass_prob: 0
  lossy_coding_prob: 0

dataset:
  max_tokens: 57600
  validate_interval_updates: 0

model:
  encoder_layers: 2
  encoder_embed_dim: 16
  encoder_ffn_embed_dim: 16
  encoder_attention_heads: 2
  mel_bins: 40
  mel_floor: 0.01
  mask_length: 2
  final_dim: 8
  rq_codebook_size: 8
  audio_cqt_bins: 14
  heads:
    onsets: null

optimization:
  max_update: 8

lr_scheduler:
  warmup_updates: 2
  decay_share: 0.5
