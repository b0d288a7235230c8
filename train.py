"""Train with `python train.py [overrides]` or `torchrun train.py [overrides]`; `--help` lists the choices."""

from equipart.training.main import main

if __name__ == "__main__":
    main()
