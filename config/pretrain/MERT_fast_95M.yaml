extends: base_fast

task:
  labels: [melrvq_0, melrvq_1, melrvq_2, melrvq_3, melrvq_4, melrvq_5, melrvq_6, melrvq_7]
  max_sample_size: 240000

dataset:
  max_tokens: 17280000  # 1.6 hours an update on eight GPUs, as MuQ

checkpoint:
  save_interval_updates: 10000

model:
  encoder_layers: 12
  encoder_embed_dim: 576
  encoder_ffn_embed_dim: 2304
  encoder_attention_heads: 9
  mask_prob: 0.9
  mask_length: 10
  final_dim: 64
  rq_codebook_size: 1024
  audio_cqt_layer: 4
  audio_register_layer: 6

optimization:
  max_update: 100000
  lr: [5.0e-4]

lr_scheduler:
  warmup_updates: 8000
