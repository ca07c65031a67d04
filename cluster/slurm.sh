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

# Runs `ray start` on some nodes until the job ends. Its own words go to a second log.
start_ray() {
    local count=$1 where=$2
    shift 2
    srun --nodes="$count" --ntasks="$count" "$where" --cpu-bind=none --kill-on-bad-exit \
        --output="slurm-$SLURM_JOB_ID-ray.out" --open-mode=append ray start --block "$@" &
}

await_nodes() {
    timeout 600 python - "$head_ip:$port" "$1" <<'PYTHON' || requeue "Ray did not start"
import socket, sys, time
import ray

address, count = sys.argv[1], int(sys.argv[2])
host, port = address.rsplit(":", 1)
while socket.socket().connect_ex((host, int(port))):
    time.sleep(1)
ray.init(address, logging_level="ERROR")
while sum(node["Alive"] for node in ray.nodes()) < count:
    time.sleep(1)
PYTHON
}

start_ray 1 --nodelist="$SLURMD_NODENAME" --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false
await_nodes 1
if ((SLURM_JOB_NUM_NODES > 1)); then
    start_ray $((SLURM_JOB_NUM_NODES - 1)) --exclude="$SLURMD_NODENAME" --address="$head_ip:$port"
    await_nodes "$SLURM_JOB_NUM_NODES"
fi

cause="a Ray node was lost"
trap 'cause="the time limit is near"' USR1
RAY_ADDRESS=$head_ip:$port "$@" &
command_id=$!
status=0
wait -n || status=$?
if kill "$command_id" 2>/dev/null; then # still running, so the signal or a node's end woke us
    wait "$command_id" || requeue "$cause"
    status=0
fi
exit "$status"
