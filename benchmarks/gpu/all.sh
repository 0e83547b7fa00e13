#!/usr/bin/env bash
# Every check and benchmark that needs a GPU. PYTHON must have finitewatch, PyTorch and the test tools.
set -uo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
failed=0
"$python" -m pytest --gpu -q -n 4 tests/gpu || failed=1
JOB_DEVICE=cuda "$python" -m pytest -q -n 8 tests/watching -m "not cpu_only" || failed=1
"$python" benchmarks/gpu/census.py || failed=1
"$python" benchmarks/step.py --device cuda --size large --rounds "${ROUNDS:-5}" --steps 10 || failed=1
"$python" benchmarks/step.py --device cuda --size small --rounds "${ROUNDS:-5}" --steps 100 || failed=1
exit $failed
