# For checking a cluster. Its updates are far smaller than the paper's.
extends: MERT_330M_multinodes

distributed_training:
  distributed_world_size: 16

task:
  batch_hours: 0

optimization:
  update_freq: [8]
