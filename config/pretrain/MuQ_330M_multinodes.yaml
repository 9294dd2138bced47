extends: MuQ_330M

distributed_training:
  distributed_world_size: 32

optimization:
  update_freq: [2]  # what task.batch_hours gives on 32 GPUs
