# `data` or `experiment` selects a preset, which holds a whole recipe. Later entries override earlier ones, and the
# command line overrides all. docs/training.md has the rules.
defaults:
  - _self_
  - encoder: tiny
  - views: digits
  - method: swav
  - preset: tiny
  - data: digits
  - experiment: null
  - optim: null
  - augment: null
  - logger: null
  - override hydra/help: equipart
  - override hydra/job_logging: none
  - override hydra/hydra_logging: default

run_dir: null  # a run found here is resumed; null creates a new folder under runs/
init_from: null  # an earlier run, whose settings and networks start this one
seed: 0
clusters: null  # null: one per class, or without labels the square root of half the images, from 2 to 50

train:
  # These change the result.
  epochs: 100  # a larger number extends a finished run
  batch_size: 256  # global, over all ranks
  drop_last: true  # drop each epoch's incomplete last batch, which holds different images every time
  shuffle: auto  # all, or blocks for nearly sequential reading; auto is blocks for large Parquet or remote sets
  shuffle_window: null  # with blocks: how many are mixed at a time; null is 128, or as many as fit in 1 GiB
  cache_images: false  # train on copies of four times a global view's side, or a teacher's; up to 4 GiB in run_dir

  # These change speed and memory. The first two also change the result a little.
  micro_batch_size: null  # gradient caching with this many images at a time; batch norm is then per micro-batch
  precision: auto  # bf16, fp16, fp32 or fp64; auto is bf16 if the hardware has it, else fp16 on a GPU and fp32 on a CPU
  activation_checkpointing: false  # recompute each of the encoder's blocks in the backward pass
  device: auto  # cpu or cuda
  compile: false  # torch.compile the networks
  cuda_graphs: false  # with compile: replay them as CUDA graphs, for small images
  workers: null  # decoding processes per rank; null divides the cores among the ranks
  profile: false  # trace five steps into run_dir/profile

  # When to stop. Each saves a checkpoint, and none changes a schedule.
  max_steps: null
  max_minutes: null
  collapse_patience: null  # after this many collapsed epochs in a row
  timeout_minutes: 30  # the longest wait for another rank; unlike the others, it saves no checkpoint

  # Logs and checkpoints.
  log_every: 20  # steps; the end of each epoch is logged too
  checkpoint_every: null  # steps
  checkpoint_minutes: 10
  keep_checkpoints: 2

optim:
  name: adamw  # lars, sgd or muon
  _target_: null  # any torch optimiser instead, such as torch.optim.RMSprop; further keys here are its arguments
  lr: 0.001  # for a batch of 256; scaled linearly with the batch size
  first_lr_fraction: 0.0  # of lr, from which the warm-up starts
  final_lr_fraction: 0.001  # of lr, at the end of the schedule
  schedule: cosine  # of lr, after the warm-up; or linear, or constant
  encoder_lr_factor: 1.0  # below 1 for fine-tuning
  layer_decay: 1.0  # each block of the encoder learns at this times the rate of the next
  frozen_fraction: 0.0  # the fraction of the encoder's blocks to freeze, counted from its input
  frozen_batch_norm: false  # do not update the running statistics of the encoder's batch norms
  warmup_epochs: 1
  weight_decay: 0.01
  final_weight_decay: null  # null keeps it constant
  exempt_biases_and_norms: true  # from weight decay, and from LARS scaling
  momentum: 0.9  # for adamw, the first beta
  betas: null  # adamw's two, in place of momentum and 0.999; for muon, those of its AdamW part
  trust: 0.001  # lars only: the trust coefficient
  trust_clip: false  # lars only: clip each layer's learning rate at lr
  grad_clip: null  # the maximum global gradient norm

augment:
  _target_: null  # your own augmentation, applied after those of the views; further keys here are its arguments

logger:
  _target_: null  # a Tracker besides TensorBoard, as logger=wandb and logger=mlflow set; further keys are its arguments

eval:
  every: null  # epochs between evaluations; null is five times per run, 0 only at the end
  split: auto  # to score: train, val or test; auto is the first of val, test and train that has labels
  cluster_on: head  # or encoder
  frozen_encoder: null  # as for `equipart cluster --encoder`: its clusters are the run's, unless the encoder's add to them
  cluster_method: kmeans  # or neighbours or auto, as in `equipart cluster --method`
  size_factor: 1.0  # embed whole images at this multiple of the global view size, since crops magnify objects
  kmeans_restarts: 10
  knn_k: 20
  knn_temperature: 0.1
  linear_probe: false  # at the end; `equipart eval` always runs it

parallel:
  spatial: 1  # ranks that split each image along its height
  exchanger: send_recv  # for the halo exchange; or all_gather, or peer_memory on one host
  batch_norm_ranks: null  # ranks that share batch statistics; null is all. Otherwise the rank count changes the result.
  shard: false  # split the networks' weights and the optimiser's state among the ranks, with FSDP2

# Turn off Hydra's own output folder, which every rank would write to.
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    name: train
