extends: MERT_fast_95M

dataset:
  max_tokens: 8640000

model:
  encoder_layers: 13
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16
  final_dim: 128

optimization:
  max_update: 200000
  update_freq: [2]

lr_scheduler:
  warmup_updates: 16000
