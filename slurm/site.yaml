# A site profile. Copy it to conf/launcher/site.yaml in your project, fill it in, and type launcher=site.
kind: slurm

# Where the job is queued and charged. Null takes the site's default.
partition: null
account: null
qos: null
constraint: null  # node features, as in "a100|h100"

# One run's resources. Give each rank a GPU, and a CPU for itself and for each loader worker.
nodes: 1
ranks: 1  # or auto, with a number for gpus
gpus: ${launcher.ranks}  # per node; with a type, a100:${launcher.ranks}
cpus: 4  # per rank
memory: 32G  # per node

# The limit of one attempt. A run requeues itself until it is done, and short jobs tend to start sooner.
time: 4h
# It must cover one update and one save.
warning: 3min

# Runs of a sweep at once. Null: as many as SLURM allows.
max_parallel: null

# Told when a job ends or fails.
mail: null

# Shell lines that run before each attempt. The job inherits the launching shell's environment and uses the
# same Python, so many sites need none.
setup: []
#  - module load cuda
#  - export NCCL_SOCKET_IFNAME=ib0

# Any other sbatch option, by its long name. True is a flag with no value.
sbatch: {}
#  exclusive: true
#  exclude: node[03-04]

# For a container: options for srun (Pyxis), and the command that starts Python (Apptainer). Null: this Python.
srun: null
#  container-image: /shared/images/pytorch.sqsh
#  container-mounts: /shared:/shared
python: null  # apptainer exec --nv /shared/images/pytorch.sif python3

# False where the login node cannot see the data, or has too little memory to build the model.
check_data: true
