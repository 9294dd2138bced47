extends: MERT_330M

distributed_training:
  distributed_world_size: 32

dataset:
  max_tokens: 600000
