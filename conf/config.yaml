# `data` or `experiment` picks a preset, and a preset's file is a whole recipe. Later entries win, and what you type
# wins over all. docs/training.md has the rules.
defaults:
  - _self_
  - encoder: tiny
  - views: digits
  - method: swav
  - preset: tiny
  - optional tuned: ${preset}/${method}  # for your own methods; the built-in ones are in the presets
  - data: digits
  - experiment: null
  - optim: null
  - override hydra/help: equipart
  - override hydra/job_logging: none
  - override hydra/hydra_logging: default

run_dir: null  # a run found here is continued; null makes a new folder under runs/
seed: 0
clusters: null  # null: one per class, or without labels the square root of half the images, from 2 to 50

train:
  # These change the result.
  epochs: 100
  batch_size: 256  # over all ranks
  drop_last: true  # leave out each epoch's remainder, which is other images every time

  # These change speed and memory. The first two also change the result a little.
  micro_batch_size: null  # embed in pieces of this many images; batch norm then sees one piece at a time
  precision: auto  # bf16, fp16, fp32 or fp64; auto is bf16 if the hardware has it, else fp16 on a GPU and fp32 on a CPU
  device: auto  # cpu or cuda
  compile: false  # torch.compile the networks
  cuda_graphs: false  # with compile: replay them as CUDA graphs, for small images
  workers: null  # decoding processes per rank; null shares out the cores
  profile: false  # trace five steps into run_dir/profile

  # When to stop. Each leaves a checkpoint, and changes no schedule.
  max_steps: null
  max_minutes: null
  collapse_patience: null  # after this many collapsed epochs in a row
  timeout_minutes: 30  # of waiting for another rank; this one leaves no checkpoint

  # What to keep.
  log_every: 20  # steps; the end of each epoch is logged too
  checkpoint_every: null  # steps
  checkpoint_minutes: 10
  keep_checkpoints: 2

optim:
  name: adamw  # lars, sgd or muon
  lr: 0.001  # for a batch of 256, and scaled in proportion
  final_lr_fraction: 0.001  # where the cosine ends
  encoder_lr_factor: 1.0  # below 1 for fine-tuning
  frozen_fraction: 0.0  # of the encoder's blocks, counted from its input, which keep their weights
  frozen_batch_norm: false  # the encoder's batch norms keep the statistics that they came with
  warmup_epochs: 1
  weight_decay: 0.01
  final_weight_decay: null  # null keeps it constant
  exempt_biases_and_norms: true  # from decay, and from the scaling of LARS
  momentum: 0.9  # for adamw, the first beta
  trust: 0.001  # lars only
  trust_clip: false  # lars only: no layer's rate exceeds lr
  grad_clip: null  # the largest norm of the whole gradient

eval:
  every: null  # epochs between scores; null is five times per run, 0 only at the end
  cluster_on: head  # or encoder
  cluster_method: kmeans  # or neighbours or auto, as in `equipart cluster --method`
  size_factor: 1.0  # whole images are embedded at this multiple of the global views' size, as crops magnify things
  kmeans_restarts: 10
  knn_k: 20
  knn_temperature: 0.1
  linear_probe: false  # at the end; `equipart eval` always has it

parallel:
  spatial: 1  # ranks that share one image, each with a strip of its rows
  exchanger: send_recv  # of the rows between strips: all_gather, or peer_memory on one host

# Every rank would write Hydra's own folder, so it writes none.
hydra:
  run:
    dir: .
  output_subdir: null
  job:
    name: train
