#!/usr/bin/env bash
# Starts Ray on the job's nodes and runs one command on it. At the time limit, or if Ray is lost, the job is requeued,
# and the command resumes. Submit it from the environment that has idit-hoi, which every node must see:
#
#   sbatch --nodes=4 cluster/slurm.sh hoi train /shared/dataset --out /shared/run --set cluster.workers=32
#
#SBATCH --job-name=hoi
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?give the command to run, as in: sbatch cluster/slurm.sh hoi doctor}"

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
head_ip=${HOI_HEAD_IP:-$(python -c 'import ray; print(ray.util.get_node_ip_address())')}
port=${HOI_RAY_PORT:-6379}
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1
export RAY_API_SERVER_ADDRESS=off # or Ray Train and Ray Data would wait for a dashboard, or ask another cluster's
unset RAY_ADDRESS

requeue() {
    if ((${SLURM_RESTART_COUNT:-0} >= ${HOI_MOST_REQUEUES:-20})); then
        echo "$1, and the job has been requeued too often" >&2
    else
        echo "$1: requeueing" >&2
        scontrol requeue "$SLURM_JOB_ID"
    fi
    exit 1
}

# Runs `ray start` on some nodes until the job ends, and returns when the cluster has $total nodes.
start_ray() {
    local count=$1 total=$2 where=$3 log=slurm-$SLURM_JOB_ID-ray.out
    shift 3
    srun --nodes="$count" --ntasks="$count" "$where" --cpu-bind=none --kill-on-bad-exit \
        --output="$log" --open-mode=append bash -c "$START_RAY" ray "$@" &
    timeout 600 python -c "$AWAIT_NODES" "$head_ip" "$port" "$total" $! && return
    echo "Ray did not start. $log ends:" >&2
    tail "$log" >&2
    exit 1
}

# Slurm hands on the login shell's limit on open files, often 1024, and Ray has connections for every core.
START_RAY='ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard; exec ray start --block "$@"'

AWAIT_NODES='
import socket, sys, time
import psutil, ray

host, port, total, srun = sys.argv[1], *map(int, sys.argv[2:])

def wait_until(condition):
    while not condition():
        if not psutil.pid_exists(srun):
            sys.exit(1)
        time.sleep(1)

wait_until(lambda: socket.socket().connect_ex((host, port)) == 0)
ray.init(f"{host}:{port}", logging_level="ERROR")
wait_until(lambda: sum(node["Alive"] for node in ray.nodes()) >= total)
'

start_ray 1 1 --nodelist="$SLURMD_NODENAME" --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false
if ((SLURM_JOB_NUM_NODES > 1)); then
    start_ray $((SLURM_JOB_NUM_NODES - 1)) "$SLURM_JOB_NUM_NODES" --exclude="$SLURMD_NODENAME" --address="$head_ip:$port"
fi

cause="a Ray node was lost"
trap 'cause="the time limit is near"' USR1
RAY_ADDRESS=$head_ip:$port "$@" &
command_id=$!
status=0
wait -n || status=$?
if kill "$command_id" 2>/dev/null; then # still running, so the signal or a node's end woke us
    wait "$command_id" || true
    requeue "$cause"
fi
exit "$status"
