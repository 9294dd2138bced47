# fast.yaml with every augmentation, and with the heads for songs.
extends: fast.yaml

task:
  crop_level_db: -20
  random_gain_db: [-24, 12]
  random_eq_db: 6
  low_pass_prob: 0.5
  lossy_coding_prob: 0.5

model:
  mel_floor: 0.001
  heads:
    contrastive: {size: 8}
    key: {layer: 1}
    onsets: {weight: 10}
