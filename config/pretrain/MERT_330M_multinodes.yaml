extends: MERT_330M

distributed_training:
  distributed_world_size: 32

dataset:
  max_tokens: 600000

optimization:
  update_freq: [30]  # what task.batch_hours gives on 32 GPUs
