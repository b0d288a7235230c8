# For `equipart sweep DIR slurm=default`. Another profile in this folder lists only what it changes.
partition: null  # null is the cluster's default
account: null
qos: null
constraint: null

# Resources per run. A run has one rank per GPU, or without GPUs one per node.
nodes: 1
gpus_per_node: null  # null is 1 if the partition has GPUs, and otherwise 0
gpu_type: null  # as `sinfo --format %G` names it, such as a100; null takes any
cpus_per_rank: null  # null is the node's CPUs per GPU, or all of them without GPUs, up to 8
memory_gb: null  # per node; null is the cluster's default
minutes: null  # until a job saves and is requeued; null is the partition's limit, up to a day

at_once: null  # the most runs of one command that run at a time; null sets no limit
setup: []  # shell lines to run first, such as "module load cuda"
sbatch: {}  # any other flags of sbatch, such as {exclude: node7, exclusive: true}
