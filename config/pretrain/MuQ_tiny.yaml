# MuQ's recipe at a size that learns in minutes on a laptop.
extends: MuQ_330M

common:
  log_interval: 20

distributed_training:
  distributed_world_size: 1
  nprocs_per_node: 1

task:
  labels: [muq_0, muq_1, muq_2, muq_3]
  max_sample_size: 96000
  batch_hours: 0
  paper_batch_hours: 0

dataset:
  max_tokens: 768000
  num_workers: 0
  validate_interval_updates: 250

checkpoint:
  save_interval_updates: 1000

model:
  subsampler_channels: 8
  encoder_layers: 3
  encoder_embed_dim: 96
  encoder_ffn_embed_dim: 256
  encoder_attention_heads: 3
  dropout: 0.0
  attention_dropout: 0.0
  activation_dropout: 0.0
  rq_codebook_size: 64
  tokenizer_updates: 300

optimization:
  max_update: 2000
  lr: [1.5e-3]
  update_freq: [1]

lr_scheduler:
  warmup_updates: 50
