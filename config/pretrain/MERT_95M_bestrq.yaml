extends: MERT_95M

task:
  labels: [rq_0]

dataset:
  max_tokens: 1200000

model:
  audio_extract_type: melspec

optimization:
  update_freq: [14]  # what task.batch_hours gives on 8 GPUs
