# @package _group_
# In the manner of the original MERT's files, at a small size.
common:
  fp16: true
  log_format: json
  log_interval: 1
  tensorboard_logdir: tensorboard
  user_dir: mert_fairseq
checkpoint:
  save_interval_updates: 25000
  keep_interval_updates: -1
  no_epoch_checkpoints: true
distributed_training:
  ddp_backend: no_c10d
  distributed_backend: nccl
  distributed_world_size: 64
  nprocs_per_node: 8
  find_unused_parameters: true
task:
  _name: mert_pretraining
  data: ???
  label_dir: ???
  labels: ???
  label_rate: ${model.label_rate}
  sample_rate: 24000
  max_sample_size: 9600
  min_sample_size: 6400
  pad_audio: false
  augmentation_effects: "[]"
dataset:
  num_workers: 1
  max_tokens: 100000
  skip_invalid_size_inputs_valid_test: true
  validate_interval: 1
criterion:
  _name: hubert
  loss_weights: [10, 1]
optimization:
  max_update: 2
  lr: [0.0005]
optimizer:
  _name: adam
  adam_betas: (0.9,0.98)
  adam_eps: 1e-06
lr_scheduler:
  _name: polynomial_decay
  warmup_updates: 1
model:
  _name: mert
  label_rate: ???
  conv_feature_layers: '[(8,10,5)] + [(8,3,2)] * 4 + [(8,2,2)] * 2'
  encoder_layers: 1
  encoder_embed_dim: 16
  encoder_ffn_embed_dim: 32
  encoder_attention_heads: 2
  mask_length: 5
  dropout_features: 0.1
  attention_relax: 32.0
  audio_cqt_loss_m: true
  mixture_prob: 0.5
  inbatch_noise_augment_len_range: "[12000, 24000]"
hydra:
  job:
    config:
      override_dirname:
        kv_sep: '-'
  run:
    dir: ???
  sweep:
    dir: ???
    subdir: ${hydra.job.config_name}__${hydra.job.override_dirname}
