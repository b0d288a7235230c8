# Weights & Biases. Needs the extra `wandb`.
_target_: equipart.training.WandbTracker
project: null  # null is WANDB_PROJECT, or else equipart
entity: null
name: null  # null is the name of run_dir
group: null
tags: null
mode: null  # online or offline; null follows wandb's own setting
