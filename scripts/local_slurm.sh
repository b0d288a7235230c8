#!/usr/bin/env bash
# SLURM with four nodes, all on this host and reachable over loopback only. For tests and for trying sweeps.
#
#   eval "$(scripts/local_slurm.sh start DIR)"     DIR holds its configuration, state and logs
#   scripts/local_slurm.sh stop DIR
#
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge. It leaves the host's own services alone.
# The partitions `normal`, the default, and `urgent` share two one-core nodes; a job in `urgent` preempts and requeues
# those in `normal`. The two nodes of `gpus` have fake GPUs, which SLURM hands out and torch cannot use.
#
# To spread the nodes over two network namespaces, run it in the first, and add `PID ADDRESS` for each after DIR: a
# process in that namespace, and the nodes' address there.
set -euo pipefail

readonly nodes=(node1 node2 gpu1 gpu2)
readonly daemons=("${nodes[@]}" controller munge)

fail() {
  echo "error: $*" >&2
  exit 1
}

# within SECONDS COMMAND...: repeat the command until it succeeds
within() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || return 1
    sleep 0.2
  done
}

pid_of() { cat "$dir/$1.pid" 2>/dev/null || true; } # A daemon removes the file when it exits.
# Check the name too, in case the PID has been reused.
is_alive() { [[ -n $1 ]] && grep -qsE 'slurm|munge' "/proc/$1/cmdline"; }
has_ended() { ! is_alive "$1"; }
nodes_are_idle() { [[ $(sinfo --noheader --states idle --format %D 2>/dev/null) == "${#nodes[@]}" ]]; }
queue_is_empty() { [[ -z $(squeue --noheader) ]]; }

configure() {
  local ports
  read -ra ports < <(python3 -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(5)]
print(*(each.getsockname()[1] for each in sockets))')
  cat <<END
ClusterName=equipart
SlurmUser=root
SlurmctldHost=$host(${addresses[0]})
SlurmctldPort=${ports[0]}
$listening

# A requeued job waits until its old credential has expired. 5 s is the minimum that SLURM accepts.
AuthType=auth/munge
AuthInfo=socket=$dir/munge.socket,cred_expire=5

StateSaveLocation=$dir/controller
SlurmctldPidFile=$dir/controller.pid
SlurmctldLogFile=$dir/controller.log
SlurmdSpoolDir=$dir/%n
SlurmdPidFile=$dir/%n.pid
SlurmdLogFile=$dir/%n.log

# No cgroups, so that it works in a container, and no check of the nodes against the real hardware.
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
ReturnToService=2
MailProg=/bin/true

SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE

GresTypes=gpu
NodeName=DEFAULT RealMemory=4096
NodeName=node1 NodeHostname=$host NodeAddr=${addresses[0]} Port=${ports[1]} CPUs=1
NodeName=node2 NodeHostname=$host NodeAddr=${addresses[1]} Port=${ports[2]} CPUs=1
NodeName=gpu1 NodeHostname=$host NodeAddr=${addresses[0]} Port=${ports[3]} CPUs=4 Gres=gpu:a100:2
NodeName=gpu2 NodeHostname=$host NodeAddr=${addresses[1]} Port=${ports[4]} CPUs=3 Gres=gpu:v100:1
PartitionName=normal Nodes=node[1-2] PriorityTier=1 MaxTime=12:00:00 Default=YES
PartitionName=urgent Nodes=node[1-2] PriorityTier=2
PartitionName=gpus Nodes=gpu[1-2]
END
}

# SLURM ignores a GPU that has no device file.
make_gpus() {
  for number in 0 1 2; do ln --symbolic --force /dev/null "$dir/fake$number"; done
  cat >"$dir/gres.conf" <<END
NodeName=gpu1 Name=gpu Type=a100 File=$dir/fake[0-1]
NodeName=gpu2 Name=gpu Type=v100 File=$dir/fake2
END
}

start() {
  ((EUID == 0)) || fail "SLURM's daemons need root"
  for program in munged slurmctld slurmd sinfo; do
    command -v "$program" >/dev/null || fail "$program is missing: apt-get install slurmctld slurmd slurm-client munge"
  done
  [[ $dir =~ ^[[:alnum:]/._-]{1,80}$ ]] || fail "slurm.conf needs a short path without spaces, not $dir"
  host=$(hostname --short)
  if (($#)); then
    pids=("$1" "$3") addresses=("$2" "$4") listening=
  else # The daemons listen on whatever address the host's name has.
    read -r address _ < <(getent ahostsv4 "$host") || true
    [[ $address == 127.* ]] || fail "$host must resolve to a loopback address: add '127.0.1.1 $host' to /etc/hosts"
    pids=() addresses=("$address" "$address") listening=CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
  fi
  has_ended "$(pid_of controller)" || fail "a SLURM already runs in $dir"
  mkdir -p "$dir/controller" "${nodes[@]/#/$dir/}"
  configure >"$SLURM_CONF"
  make_gpus
  trap 'stop; fail "SLURM did not start; its logs are in $dir"' EXIT
  (
    mungekey --create --force --keyfile "$dir/munge.key"
    munged --force --socket "$dir/munge.socket" --key-file "$dir/munge.key" --seed-file "$dir/munge.seed" \
      --pid-file "$dir/munge.pid" --log-file "$dir/munge.log"
    slurmctld -c
    for index in "${!nodes[@]}"; do
      pid=${pids[index % 2]:-}
      ${pid:+nsenter --target "$pid" --net --uts --mount} slurmd -N "${nodes[index]}"
    done
  ) </dev/null &>"$dir/start.log"
  within 60 nodes_are_idle
  trap - EXIT
  printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
}

stop() {
  if is_alive "$(pid_of controller)"; then
    squeue --noheader --format %F | xargs --no-run-if-empty scancel && within 45 queue_is_empty || true
  fi
  for daemon in "${daemons[@]}"; do
    pid=$(pid_of "$daemon")
    if is_alive "$pid"; then
      kill "$pid"
      within 20 has_ended "$pid" || kill -KILL "$pid"
    fi
  done
}

[[ "$# ${1:-}" =~ ^(2\ start|6\ start|2\ stop)$ ]] || fail "usage: $0 start|stop DIR"
dir=$(realpath --canonicalize-missing "$2")
export SLURM_CONF=$dir/slurm.conf
"$1" "${@:3}"
