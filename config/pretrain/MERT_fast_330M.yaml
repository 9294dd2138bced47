extends: MERT_fast_95M

dataset:
  max_tokens: 8640000

model:
  encoder_layers: 13
  encoder_embed_dim: 1024
  encoder_ffn_embed_dim: 4096
  encoder_attention_heads: 16

optimization:
  update_freq: [2]
