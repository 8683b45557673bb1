#!/usr/bin/env bash
# sbatch --nodes=1 --gpus-per-node=8 --time=24:00:00 infra/slurm.sh paper --out s3://BUCKET/runs/paper
# `paper` has 8 workers of one GPU each. For --nodes=2, add resources.workers=16.
# The arguments are those of `prospect run`. Before the time limit, the job saves a snapshot and requeues.
#SBATCH --job-name=prospect
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --signal=B:TERM@600
#SBATCH --open-mode=append
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_ADDRESS=$head:$port RAY_USAGE_STATS_ENABLED=0
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=570 # A pre-empted node waits for the snapshot.
# Without this file, Ray's head queries three cloud metadata services to detect its provider.
[[ -e ~/ray_bootstrap_config.yaml ]] || echo '{}' >~/ray_bootstrap_config.yaml

srun --nodes=1 --nodelist="$head" ray start --block --head --port="$port" --include-dashboard=false &
if ((SLURM_JOB_NUM_NODES > 1)); then
    srun --nodes=$((SLURM_JOB_NUM_NODES - 1)) --exclude="$head" ray start --block --address="$RAY_ADDRESS" &
fi
timeout 600 python -c "
import ray, time
ray.init()
while len(ray.nodes()) < $SLURM_JOB_NUM_NODES: time.sleep(1)"

prospect run "$@" &
run_pid=$!
trap 'kill -TERM $run_pid; wait $run_pid || scontrol requeue "$SLURM_JOB_ID"; exit' TERM
wait $run_pid
