#!/bin/bash
# A throw-away SLURM on the loopback interface, with all its files in one folder. Needs slurm-wlm and munge,
# and no root.
#
#   slurm/cluster.sh up /tmp/cluster && source /tmp/cluster/env
#   slurm/cluster.sh down /tmp/cluster
#
# `away` stops the controller alone, and `back` starts it again, with whatever slurm.conf says by then.
# It has two nodes with four CPUs and two pretend GPUs each, and no accounting. Jobs in the partition `high`
# preempt those in `low` (the default) at once, and those in `grace` after ten seconds.
# It finds three free ports, unless PORTS names them. EXTRA holds further lines for slurm.conf.
set -euo pipefail
export PATH=$PATH:/usr/sbin

if [[ $# != 2 || ! $1 =~ ^(up|down|away|back)$ ]]; then
  echo "Usage: $0 up|down|away|back FOLDER" >&2
  exit 2
fi
mkdir -p "$2"
home=$(realpath "$2")
export SLURM_CONF=$home/slurm.conf
# A job is told its nodes' names and must be able to reach them, so the names are addresses.
nodes=(127.0.0.1 127.0.0.2)

start() {
  local name=$1
  shift
  : >"$home/$name.out"
  setsid "$@" </dev/null >"$home/$name.out" 2>&1 &
  echo $! >"$home/$name.started"
}

await() {
  for _ in $(seq 600); do
    "$@" >/dev/null 2>&1 && return
    sleep 0.1
  done
  echo "Gave up waiting for: $*. See the .out files in $home." >&2
  return 1
}

# A process id may have been reused since it was noted, but not with this cluster's variable.
is_ours() { grep -qzxF "SLURM_CONF=$SLURM_CONF" "/proc/$1/environ" 2>/dev/null; }
has_ended() { ! is_ours "$1"; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }
nodes_are_idle() { [[ $(sinfo --noheader --partition=low --format='%D %t') == "2 idle" ]]; }

down() {
  if [[ -f $home/controller.started ]] && is_ours "$(<"$home/controller.started")"; then
    scancel --user="$(id -un)" || true
    await queue_is_empty || true
  fi
  stop "${nodes[@]}" controller munge
}

away() { stop controller; }

back() {
  start controller slurmctld -D
  await grep -q 'Running as primary' "$home/controller.out"
}

stop() {
  for name; do
    [[ -f $home/$name.started ]] || continue
    pid=$(<"$home/$name.started")
    if is_ours "$pid"; then
      kill "$pid"
      await has_ended "$pid" || kill -KILL "$pid"
    fi
    rm "$home/$name.started"
  done
}

# At random, for clusters that start together, and below the range that outgoing connections take theirs from.
free_ports() {
  for port in $(shuf --input-range=10000-32767 --head-count=100); do
    grep -qs ":$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6 || printf '%s ' "$port"
  done
}

configure() {
  local ports
  read -ra ports <<<"${PORTS:-$(free_ports)}"
  mkdir -p "$home"/{state,devices} "${nodes[@]/#/$home/spool/}"
  ln -sf /dev/null "$home/devices/gpu0"
  ln -sf /dev/null "$home/devices/gpu1"
  echo "Name=gpu File=$home/devices/gpu[0-1] Flags=nvidia_gpu_env" >"$home/gres.conf"
  printf 'export SLURM_CONF=%q\n' "$SLURM_CONF" >"$home/env"
  (umask 077 && head -c 128 /dev/urandom >"$home/munge.key")
  cat >"$SLURM_CONF" <<END
ClusterName=loopback
SlurmctldHost=$(hostname -s)($address)
SlurmctldPort=${ports[0]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
MailProg=/bin/true

StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool/%n
SlurmctldPidFile=$home/controller.pid
SlurmdPidFile=$home/%n.pid
SlurmdLogFile=$home/%n.log

# A requeued job is held until its old credential has expired: two minutes, unless this says less.
AuthInfo=socket=$home/munge.socket,cred_expire=5
SchedulerParameters=sched_interval=1,sched_min_interval=0,batch_sched_delay=0,bf_interval=1
KillWait=10
MinJobAge=3600
# A node that was set down by hand stays down until it is resumed.
ReturnToService=1

# No cgroups, and nodes are taken at their word, so that this runs in a container.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE

NodeName=DEFAULT CPUs=4 RealMemory=64000 Gres=gpu:2
NodeName=${nodes[0]} NodeAddr=$address Port=${ports[1]}
NodeName=${nodes[1]} NodeAddr=$address Port=${ports[2]}
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=grace Nodes=ALL PriorityTier=1 GraceTime=10
PartitionName=high Nodes=ALL PriorityTier=9 PreemptMode=OFF
${EXTRA:-}
END
}

up() {
  if [[ -f $home/munge.started ]]; then
    echo "A cluster is up in $home. End it first with: $0 down $home" >&2
    exit 2
  fi
  # SLURM listens on the address of the host's name.
  address=$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 { print $1 }') || true
  if [[ $address != 127.* ]]; then
    echo "$(hostname) does not resolve to loopback. Put '127.0.0.1 $(hostname)' first in /etc/hosts." >&2
    exit 3
  fi
  trap '[[ $? == 0 ]] || down' EXIT
  configure
  start munge munged --foreground --force --origin=127.0.0.1 --socket="$home/munge.socket" \
    --key-file="$home/munge.key" --pid-file="$home/munge.pid" --seed-file="$home/munge.seed"
  await munge --no-input --socket="$home/munge.socket"
  back
  for node in "${nodes[@]}"; do
    start "$node" slurmd -D -N "$node"
  done
  await nodes_are_idle
}

"$1"
