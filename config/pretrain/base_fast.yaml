# What the MERT_fast presets share. It is not a preset itself. docs/explanation/recipe.md gives the reasons.
extends: base

task:
  online_teachers: [melrvq]
  precision: fastest
  pad_audio: true
  min_sample_size: 24000
  transpose_semitones: 6
  crop_level_db: -20
  random_gain_db: [-24, 12]
  random_eq_db: 3
  low_pass_prob: 0.15
  lossy_coding_prob: 0.15
  batch_world_size: 8

model:
  audio_extract_type: conformer
  mel_floor: 0.001
  dropout: 0.0
  attention_dropout: 0.0
  mixture_prob: 0.0
  skip_nomask: false
  audio_cqt_bins: 168
  audio_cqt_log: true
  audio_cqt_loss_u: true
  audio_chroma_loss: true
  audio_register_loss: true
  heads:
    onsets: {weight: 10}

criterion:
  pred_nomask_weight: 1.0
  loss_weights: [0, 10]
  chroma_weight: 10
  register_weight: 300

optimization:
  clip_norm: 100.0  # a healthy run stays below it
  update_freq: [1]

lr_scheduler:
  _name: hold_decay
