#!/bin/bash
# Usage: two_nodes.sh PORT -m MODULE. Starts two torchrun nodes on loopback, as `srun` would.
port=$1
shift
trap 'kill -KILL 0' TERM  # srun, too, responds to SIGTERM by killing its tasks.
options=(--nnodes 2 --nproc-per-node 1 --master-addr 127.0.0.1 --master-port "$port")
python -m torch.distributed.run "${options[@]}" --node-rank 0 "$@" &
python -m torch.distributed.run "${options[@]}" --node-rank 1 "$@"
status=$?
wait $! && exit $status
