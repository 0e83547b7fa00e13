#!/usr/bin/env bash
# Record the GPU fixtures into OUTDIR: every job, or only those named.
# Needs ncu, nvcc, permission to read GPU counters, and a python3 with torch, nvidia-ml-py and
# cupti-python. Changes no GPU setting. A job that fails does not stop the others.
set -uo pipefail

out=${1:?usage: record.sh OUTDIR [JOB...]}
shift
wanted=" $* "
here=$(dirname "$0")
failed=0
mkdir -p "$out" || exit
export PYTHONDONTWRITEBYTECODE=1

job() {
    local limit_s=$1 name=$2 started=$SECONDS status=0
    shift 2
    [[ $wanted == "  " || $wanted == *" $name "* ]] || return 0
    timeout --kill-after=5 "$limit_s" python3 "$here/$name.py" "$out" "$@" || status=$?
    echo "$name${*:+ $*}: exit $status after $((SECONDS - started)) s" >&2
    ((status == 0)) || failed=1
}

# One at a time: the tools exclude each other, and the timings need an idle GPU.
job 60 versions
job 45 torch_trace eager
job 30 torch_trace graph
job 30 cupti_activity
job 45 cupti_buffers
job 75 pm_samples
job 30 nvml_replies
job 40 gpm_samples
job 90 ncu_counters
job 90 ncu_pipe
job 300 profiler_window

python3 "$here/scrub.py" "$out" || failed=1
exit "$failed"
