# The first stage of MuQ's published recipe. docs/explanation/design.md lists where it differs.
extends: base

task:
  labels: [muq_0, muq_1, muq_2, muq_3, muq_4, muq_5, muq_6, muq_7]
  online_teachers: [muq]
  max_sample_size: 720000
  batch_hours: 1.6  # 192 crops
  paper_batch_hours: 1.6

dataset:
  max_tokens: 2160000  # three crops, over which batch norm takes its statistics

checkpoint:
  save_interval_updates: 10000

model:
  audio_extract_type: muq
  mel_bins: 128
  subsampler_channels: 512
  encoder_layers: 12
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  dropout: 0.1
  attention_dropout: 0.1
  activation_dropout: 0.1
  mask_blocks: true
  mask_prob: 0.6
  mask_length: 10
  linear_head: true
  rq_codebook_size: 1024
  audio_cqt_loss_m: false
  mixture_prob: 0.0

optimization:
  lr: [5.0e-4]
  clip_norm: 10.0
  update_freq: [8]  # what task.batch_hours gives on 8 GPUs
