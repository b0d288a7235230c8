# For `equipart sweep DIR slurm=default`. Another profile in this folder lists only what it changes.
partition: null  # null is the cluster's default
account: null
qos: null
constraint: null

# What each run gets. It has one rank per GPU, or without GPUs one per node.
nodes: 1
gpus_per_node: null  # null is 1 if the partition has GPUs, and otherwise 0
cpus_per_rank: null  # null is a fair share of the node, up to 8
memory_gb: null  # per node; null is the cluster's default
minutes: null  # until a job saves and is requeued; null is the partition's limit, up to a day

at_once: null  # the most runs that run together; null sets no limit
setup: []  # shell lines to run first, such as "module load cuda"
sbatch: {}  # any other flags of sbatch, such as {exclude: node7, exclusive: true}
