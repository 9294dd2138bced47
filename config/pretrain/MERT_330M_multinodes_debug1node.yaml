extends: MERT_330M_multinodes_debug2node

distributed_training:
  distributed_world_size: 8
