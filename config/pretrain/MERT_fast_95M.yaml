# MuQ's objective, batch and learning rate, on an encoder without its subsampler and its batch norm.
extends: base_fast

task:
  labels: [muq_0, muq_1, muq_2, muq_3, muq_4, muq_5, muq_6, muq_7]
  online_teachers: [muq]
  max_sample_size: 720000
  batch_world_size: 8

dataset:
  max_tokens: 17280000  # 1.6 hours an update on eight GPUs

checkpoint:
  save_interval_updates: 10000

model:
  audio_extract_type: conformer
  mel_floor: 0.001
  encoder_layers: 12
  encoder_embed_dim: 576
  encoder_ffn_embed_dim: 2304
  encoder_attention_heads: 9
  dropout: 0.1
  attention_dropout: 0.1
  activation_dropout: 0.1
  mask_prob: 0.6
  mask_length: 10
  linear_head: true
  rq_codebook_size: 1024
  audio_cqt_loss_m: false

optimization:
  lr: [5.0e-4]
