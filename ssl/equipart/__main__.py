"""Lets torchrun start any command: `torchrun --nproc-per-node 2 -m equipart train`."""

from equipart.cli import main

if __name__ == "__main__":
    main()
