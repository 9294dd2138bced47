# MARBLE's GTZAN beat tracking for a MERT_fast_95M model. docs/how-to/evaluate.md has the steps.
# The probe and its training have the settings of MARBLE's configs for MERT and MuQ, so that the scores compare.
# For another preset, change the three marked values.

seed_everything: 1234

model:
  class_path: marble.tasks.GTZANBeatTracking.probe.ProbeAudioTask
  init_args:
    sample_rate: &sample_rate 24000
    fps: &fps 25  # MODEL: frames a second
    encoder:
      class_path: mert_plugin.harnesses.MarbleEncoder
      init_args: {frozen: true}  # the checkpoint is the one in the variable MERT_CHECKPOINT
    emb_transforms:
      - class_path: marble.modules.transforms.MLPReduce
        init_args:
          num_layers: 13  # MODEL: its layers, plus one
          hidden_size: &width 576  # MODEL: its width
    decoders:
      - class_path: marble.tasks.GTZANBeatTracking.probe.BeatDownbeatTempoMultitaskDecoder
        init_args:
          fps: *fps
          joint_decoder:
            class_path: marble.modules.decoders.MLPDecoderKeepTime
            init_args:
              in_dim: *width
              hidden_layers: [512]
              out_dim: 3
              dropout: 0.2
              activation_fn: {class_path: torch.nn.ReLU}
          tempo_decoder:
            class_path: marble.tasks.GTZANBeatTracking.modules.FFTTempoEstimator
            init_args: {label_fps: *fps, freq_resolution: 4}
    use_ema: false
    loss_weights: [1.0, 1.0, 0.0]  # beats, downbeats and tempo
    losses:
      - &frame_loss
        class_path: marble.tasks.GTZANBeatTracking.probe.CustomBCEWithLogitsLoss
        init_args: {pos_weight: null, time_dim_mismatch_tol: 5}
      - *frame_loss
      - {class_path: torch.nn.MSELoss, init_args: {reduction: mean}}
    metrics:
      val: &metrics
        beat_f1: &f_measure
          class_path: marble.tasks.GTZANBeatTracking.metrics.TimeEventFMeasure
          init_args: {label_freq: *fps, tol: 0.07, threshold: 0.99}
        downbeat_f1: *f_measure
        tempo_mae: {class_path: marble.tasks.GTZANBeatTracking.metrics.TempoMAE}
        tempo_acc: {class_path: marble.tasks.GTZANBeatTracking.metrics.TempoAccuracy, init_args: {tol: 0.04}}
      test: *metrics

# There are no audio_transforms: the encoder itself applies whatever normalisation it was trained with.
data:
  class_path: marble.tasks.GTZANBeatTracking.datamodule.GTZANBeatTrackingDataModule
  init_args:
    batch_size: 8
    num_workers: 8
    train:
      class_path: marble.tasks.GTZANBeatTracking.datamodule.GTZANBeatTrackingAudioTrain
      init_args: &clips
        jsonl: data/GTZAN/GTZANBeatTracking.train.jsonl
        num_neighbors: 2
        sample_rate: *sample_rate
        label_freq: *fps
        clip_seconds: 10
        min_clip_ratio: 0.8
        channels: 1
        channel_mode: first
        use_local_bpm: false
    val:
      class_path: marble.tasks.GTZANBeatTracking.datamodule.GTZANBeatTrackingAudioVal
      init_args: {<<: *clips, jsonl: data/GTZAN/GTZANBeatTracking.val.jsonl, num_neighbors: 0}
    test:
      class_path: marble.tasks.GTZANBeatTracking.datamodule.GTZANBeatTrackingAudioTest
      init_args: {<<: *clips, jsonl: data/GTZAN/GTZANBeatTracking.test.jsonl, num_neighbors: 0}

optimizer: {class_path: torch.optim.Adam, init_args: {lr: 0.001}}
lr_scheduler:
  class_path: lightning.pytorch.cli.ReduceLROnPlateau
  init_args: {monitor: val/beat_f1, mode: max, factor: 0.5, patience: 5}

trainer:
  accelerator: auto
  devices: 1
  precision: bf16-mixed
  max_epochs: 50
  accumulate_grad_batches: 8
  log_every_n_steps: 5
  logger: {class_path: lightning.pytorch.loggers.CSVLogger, init_args: {save_dir: output/mert_plugin_beats}}
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: output/mert_plugin_beats/checkpoints, filename: best, save_top_k: 1}
    - class_path: marble.modules.callbacks.LoadLatestCheckpointCallback  # gives `test` the weights of `fit`
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val/beat_f1, mode: max, patience: 10}
