"""Train with `python train.py [overrides]` or `torchrun train.py [overrides]`; `--help` lists the choices."""

from equipart.cli import train_main

if __name__ == "__main__":
    train_main()
