#!/bin/bash
# A disposable one-node Slurm cluster for tests, as strict as a production site: accounting, a QOS with limits,
# preemption by cancelling, a hidden GPU partition, and proctrack/cgroup where cgroup v1's freezer is mounted.
# Needs root and Debian's slurm-wlm slurmdbd mariadb-server-core munge iproute2.
#
# Usage: slurm-up.sh start | run CMD... | admin CMD... | stop
# `run` executes a command as the user nobody, and `admin` as root.
#
# All state is in $SLURM_TEST_DIR. The daemons have a private network namespace with only a loopback device
# (srun opens wildcard listeners), so clients must go through `run` or `admin`.
# $SLURM_TEST_READABLE lists, separated by colons, paths that the user must read although a parent is private.
set -euo pipefail
D=${SLURM_TEST_DIR:-${TMPDIR:-/tmp}/slurm-test}
# Slurm names its cgroups by node, so clusters that run side by side need different node names.
NODE=node$(echo "$D" | cksum | cut -d' ' -f1)
FREEZER=/sys/fs/cgroup/freezer
export SLURM_CONF=$D/slurm.conf
ENTER=(nsenter --net="$D/netns" --mount="$D/mntns" env -C "$PWD")

inside() { "${ENTER[@]}" "$@"; }
spawn() {
    local name=$1; shift
    setsid "${ENTER[@]}" "$@" </dev/null >"$D/$name.out" 2>&1 &
    echo $! >"$D/$name.started"
}
wait_until() {
    for _ in $(seq 240); do "$@" >/dev/null 2>&1 && return 0; sleep 0.25; done
    echo "timed out waiting for: $* (logs in $D)" >&2; return 1
}
is_node_idle() { [ "$(inside sinfo -h -p gpu -o %T)" = idle ]; }
is_queue_empty() { [ -z "$(inside squeue -h -a)" ]; }

# An overlay takes its root's mode from the upper directory, and changes nothing outside the mount namespace.
expose_path() {
    local directory="" part upper
    for part in ${1//\// }; do
        directory+=/$part
        [ -n "$(inside find "$directory" -maxdepth 0 -type d ! -perm -o=x)" ] || continue
        upper=$(inside mktemp -d -p "$D/overlays")
        inside install -d -m 755 "$upper/root" "$upper/work"
        inside mount -t overlay none -o "lowerdir=$directory,upperdir=$upper/root,workdir=$upper/work" "$directory"
    done
}

create_namespaces() {
    touch "$D/netns" "$D/mntns"
    mount --bind --make-private "$D" "$D"  # a mount namespace can be bound only below a private mount
    # Some kernels refuse this on all but one CPU, since each allocates namespace ids from its own range.
    for cpu in $(seq 0 $(($(nproc --all) - 1))); do
        taskset -c "$cpu" unshare --mount="$D/mntns" true 2>/dev/null && break
    done
    unshare --net="$D/netns" ip link set lo up
    # Slurm resolves with AI_ADDRCONFIG, which fails if 127.0.0.1 is the only address.
    inside ip addr add 127.0.0.2/8 dev lo
    inside mount -t tmpfs none "$D/overlays"
    local path paths; IFS=: read -ra paths <<<"${SLURM_TEST_READABLE:-}"
    for path in "${paths[@]}"; do expose_path "$path"; done
}

write_configuration() {
    local proctrack=linuxproc
    if [ -w "$FREEZER" ]; then proctrack=cgroup; fi
    mknod -m 666 "$D/gpu0" c 1 3  # the "GPU": a null device
    echo "Name=gpu File=$D/gpu0" >"$D/gres.conf"
    echo "CgroupPlugin=cgroup/v1" >"$D/cgroup.conf"
    cat >"$SLURM_CONF" <<E
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket=$D/munge.sock
StateSaveLocation=$D/ctld
SlurmdSpoolDir=$D/spool
SlurmctldPidFile=$D/slurmctld.pid
SlurmdPidFile=$D/slurmd.pid
SlurmctldLogFile=$D/slurmctld.log
SlurmdLogFile=$D/slurmd.log
ProctrackType=proctrack/$proctrack
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass=$D/munge.sock
AccountingStorageEnforce=associations,limits,qos
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SchedulerParameters=batch_sched_delay=0,sched_interval=2
SlurmdParameters=config_overrides
ReturnToService=2
MinJobAge=43200
KillWait=10
GresTypes=gpu
NodeName=$NODE NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000 Gres=gpu:1 State=UNKNOWN
PartitionName=cpu Nodes=$NODE Default=YES MaxTime=INFINITE State=UP
PartitionName=gpu Nodes=$NODE Hidden=YES MaxTime=INFINITE State=UP
PartitionName=urgent Nodes=$NODE PriorityTier=10 AllowGroups=root MaxTime=INFINITE State=UP
E
    install -m 600 /dev/stdin "$D/slurmdbd.conf" <<E
AuthType=auth/munge
AuthInfo=socket=$D/munge.sock
DbdHost=localhost
SlurmUser=root
PidFile=$D/slurmdbd.pid
LogFile=$D/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
E
    # Snakemake's jobstep plugin drops SLURM_CONF, which a site with /etc/slurm/slurm.conf does not need.
    inside mount --bind "$D" /etc/slurm
}

start_accounting() {
    local options=(--no-defaults --user=root --datadir="$D/database" --innodb-flush-log-at-trx-commit=0 --debug-no-sync)
    mariadb-install-db "${options[@]}" --skip-test-db >"$D/mariadb-install.out" 2>&1
    spawn mariadbd mariadbd "${options[@]}" --skip-grant-tables --bind-address=127.0.0.1 --socket="$D/database.sock"
    wait_until test -S "$D/database.sock"
    spawn slurmdbd slurmdbd -D
    wait_until inside sacctmgr -i add cluster test
    {
        inside sacctmgr -i add account lab
        inside sacctmgr -i add user nobody account=lab
        inside sacctmgr -i modify qos normal set MaxSubmitJobs=3 MaxWall=1-00:00:00
    } >"$D/sacctmgr.out"
}

start() {
    if mountpoint -q "$D"; then echo "already started in $D" >&2; exit 1; fi
    if [ -e "$D" ] && [ ! -e "$D/.slurm-test" ]; then echo "$D is not ours" >&2; exit 1; fi
    rm -rf "$D"; mkdir -p "$D"/{ctld,spool,overlays}; touch "$D/.slurm-test"
    install -d -o nobody "$D/home"
    trap stop EXIT
    create_namespaces
    write_configuration
    mungekey --create --keyfile="$D/munge.key"
    spawn munged munged --foreground --socket="$D/munge.sock" --key-file="$D/munge.key" \
        --pid-file="$D/munged.pid" --seed-file="$D/munged.seed"
    wait_until munge -n -S "$D/munge.sock"
    start_accounting
    spawn slurmctld slurmctld -D
    spawn slurmd slurmd -D -N "$NODE"
    wait_until is_node_idle
    trap - EXIT
    inside sinfo -a -o '%P %T %c %m %G'
}

stop() {
    mountpoint -q "$D" || return 0
    if [ -e "$D/slurmd.started" ]; then
        inside timeout 10 sh -c 'squeue -h -a -o %i | xargs -r scancel' && wait_until is_queue_empty || true
    fi
    local name pid namespace; namespace="net:[$(stat -c %i "$D/netns")]"
    for name in slurmd slurmctld slurmdbd mariadbd munged; do
        [ -e "$D/$name.started" ] || continue
        pid=$(cat "$D/$name.started"); rm "$D/$name.started"
        # Signal the recorded id only while it is still a process in this cluster's namespace.
        [ "$(readlink "/proc/$pid/ns/net")" = "$namespace" ] || continue
        kill -9 "$pid"; wait_until test ! -e "/proc/$pid/ns/net"
    done
    find "$FREEZER" -depth -type d -path "*/slurm_$NODE*" -delete 2>/dev/null || true
    umount --recursive --lazy "$D"
}

case ${1:-} in
    start | stop) "$1" ;;
    admin) shift; exec "${ENTER[@]}" "$@" ;;
    run)
        shift
        exec "${ENTER[@]}" HOME="$D/home" USER=nobody LOGNAME=nobody \
            setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
        ;;
    *) echo "usage: $0 start | run CMD... | admin CMD... | stop" >&2; exit 2 ;;
esac
