extends: MERT_330M_multinodes

distributed_training:
  distributed_world_size: 16
