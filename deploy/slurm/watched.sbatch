#!/usr/bin/env bash
# Runs a command as the tasks of a watched job. It needs no root and no service:
#
#   sbatch --nodes 2 --ntasks-per-node 8 watched.sbatch python train.py
#
# With FINITEWATCH_ENDPOINT set, the tasks report to that daemon. Otherwise one runs beside them
# on the first node, with keys that last for this job, and leaves its findings and history in
# finitewatch-JOB. Submit from a folder that every node sees, with finitewatch on the PATH.
#
# FINITEWATCH_HOST is the first node as the others reach it, if that is not its host name.

set -euo pipefail
: "${SLURM_JOB_ID:?submit this with sbatch}" "${1:?name the command to run after the script}"

# A job that submits its successor passes on the address and keys of a daemon that is about to end.
if [ -n "${FINITEWATCH_DAEMON_OF_JOB:-}" ]; then
    unset FINITEWATCH_{DAEMON_OF_JOB,ENDPOINT,KEY_FILE,SERVER_KEY_FILE,URL,TOKEN_FILE}
fi
if [[ ${FINITEWATCH_JOB_SCOPE:-} == *"\"FINITEWATCH_JOB_ID\": \"${FINITEWATCH_JOB_ID:-}\""* ]]; then
    unset FINITEWATCH_JOB_ID # that job's id
fi
if [ -n "${FINITEWATCH_ENDPOINT:-}" ]; then
    exec srun finitewatch run -- "$@"
fi

folder=$PWD/finitewatch-$SLURM_JOB_ID
mkdir -p -m 700 "$folder"
keys=$(mktemp -d "$folder/keys.XXXXXX")
trap 'rm -rf "$keys"' EXIT

start_daemon() {
    finitewatch keygen "$keys/daemon" &&
        finitewatch keygen "$keys/job" &&
        finitewatch keygen --token "$keys/http" || return
    # Any free ports, since jobs may share a node. The token keeps the node's other users out.
    cat >"$keys/config.yaml" <<EOF
listen: tcp://0.0.0.0:0
http: 127.0.0.1:0
access: {key_file: daemon.key, client_keys: job.pub, token_file: http.token}
EOF
    finitewatch serve --config "$keys/config.yaml" --data-dir "$folder/data" &
    daemon=$!
    local announced='taking records on tcp://0.0.0.0:([0-9]+), serving ([^,]+),'
    for _ in $(seq 600); do
        [[ $(<"$folder/daemon.log") =~ $announced ]] && return
        kill -0 "$daemon" || return
        sleep 0.2
    done
    kill "$daemon"
    return 1
}

if ! start_daemon 2>"$folder/daemon.log"; then
    echo "finitewatch: no daemon would start, so this job is not watched: see $folder/daemon.log" >&2
    srun "$@"
    exit
fi
# Not $HOSTNAME: Slurm sets that to its own name for the node, which need not resolve.
export FINITEWATCH_ENDPOINT=tcp://${FINITEWATCH_HOST:-$(uname -n)}:${BASH_REMATCH[1]}
export FINITEWATCH_KEY_FILE=$keys/job.key FINITEWATCH_SERVER_KEY_FILE=$keys/daemon.pub
export FINITEWATCH_URL=${BASH_REMATCH[2]} FINITEWATCH_TOKEN_FILE=$keys/http.token
export FINITEWATCH_DAEMON_OF_JOB=$SLURM_JOB_ID

# At the time limit, or on scancel, Slurm signals every process. This script must survive that, to
# wait for the daemon's last commit.
trap : TERM
code=0
srun finitewatch run -- "$@" || code=$?

finitewatch explain "${FINITEWATCH_JOB_ID:-$SLURM_JOB_ID}" | tee "$folder/findings.txt" || true
kill "$daemon" 2>/dev/null || true
wait "$daemon" || true
exit "$code"
