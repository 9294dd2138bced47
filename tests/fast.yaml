# The `conformer` family at the size of micro.yaml, with MERT_fast's first recipe. songs.yaml adds the rest of that.
extends: base_fast

common:
  log_interval: 1
  log_format: json

distributed_training:
  distributed_world_size: 1
  nprocs_per_node: 1

task:
  precision: fp32
  labels: [melrvq_0, melrvq_1]
  online_teachers: [melrvq]
  max_sample_size: 14400
  min_sample_size: 7000
  transpose_semitones: 6
  batch_world_size: 1

dataset:
  max_tokens: 57600
  num_workers: 0
  validate_interval_updates: 0

model:
  audio_extract_type: conformer
  frozen_projection: true
  encoder_layers: 2
  encoder_embed_dim: 16
  encoder_ffn_embed_dim: 16
  encoder_attention_heads: 2
  depthwise_conv_kernel_size: 5
  dropout: 0.0
  attention_dropout: 0.0
  mel_bins: 40
  mel_floor: 0.01
  mask_blocks: false
  mask_prob: 0.65
  mask_length: 2
  skip_nomask: false
  final_dim: 8
  rq_codebook_size: 8
  melrvq_bands: 16
  audio_cqt_bins: 14
  audio_cqt_log: true
  audio_cqt_loss_u: true
  audio_cqt_layer: 1
  audio_chroma_loss: true
  audio_register_loss: true
  audio_register_layer: 2

criterion:
  pred_nomask_weight: 1.0
  loss_weights: [0, 10]
  chroma_weight: 10
  register_weight: 300

optimization:
  max_update: 8
  lr: [2.0e-3]
  clip_norm: 100.0

optimizer:
  _name: muon
  muon_steps: 3

lr_scheduler:
  warmup_updates: 2
  decay_share: 0.5
