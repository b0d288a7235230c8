app_name: equipart
header: Train an image encoder by self-supervised clustering, and cluster the images with it.
footer: |-
  Hydra's own flags: --cfg job prints the config that your overrides give, -m sweeps, --hydra-help lists the rest.
template: |
  ${hydra.help.header}

    python train.py                                      the digits, in about a minute
    python train.py data=folder data.root=PHOTOS clusters=20 run_dir=runs/photos
    torchrun --standalone --nproc-per-node 2 train.py method=dino train.epochs=50

  Choose with GROUP=NAME. An encoder may also be any of torchvision's, timm:NAME or hf:NAME.

  $APP_CONFIG_GROUPS
  Change any of these with KEY=VALUE, as in train.batch_size=512. Unless you do, the values under by_method
  replace those above them, and the rules under fit adapt them to the images.

  $CONFIG
  ${hydra.help.footer}
