# Small enough to train on one CPU core. docs/explanation/design.md gives the reasons, and benchmarks/README.md the
# time and the scores.
extends: base_fast

common:
  log_interval: 100

distributed_training:
  distributed_world_size: 1
  nprocs_per_node: 1

task:
  labels: [melrvq_0, melrvq_1]
  online_teachers: [melrvq]
  normalize: true
  max_sample_size: 24000
  transpose_semitones: 2
  whole_semitones: true
  random_eq_db: 8
  low_pass_prob: 0.15

dataset:
  max_tokens: 1536000
  num_workers: 0
  validate_interval_updates: 100

model:
  audio_extract_type: mel_cnn
  mel_floor: 0.03
  subsampler_channels: 96
  encoder_layers: 1
  encoder_embed_dim: 192
  encoder_ffn_embed_dim: 192
  encoder_attention_heads: 3
  depthwise_conv_kernel_size: 5
  dropout: 0.0
  attention_dropout: 0.0
  mask_prob: 0.05
  mask_length: 2
  final_dim: 32
  rq_codebook_size: 64
  melrvq_bands: 16
  audio_cqt_bins: 168
  audio_cqt_log: true
  audio_cqt_loss_u: true
  audio_chroma_loss: true
  audio_register_loss: true
  heads:
    contrastive: {layer: 0, hidden: 512}
    onsets: {weight: 0.5}

criterion:
  pred_masked_weight: 0.02
  loss_weights: [0, 0.5]
  chroma_weight: 2
  register_weight: 10

optimization:
  max_update: 600
  lr: [2.0e-3]

optimizer:
  _name: muon
  muon_steps: 3

lr_scheduler:
  warmup_updates: 20
  decay_share: 0.5
