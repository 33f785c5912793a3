#!/usr/bin/env bash
# The one command for a GPU. Its stages are the CUDA tests, the kernel benchmark, the benchmark across cards if there
# are several, and as much of the benchmark on real models as then fits.
#     scripts/gpu.sh [tests|kernels|cards|models [ARGUMENTS...]]
# A stage that is named runs alone, has all the time, and is passed the arguments, as in `gpu.sh models --resume`.
# It uses the machine's own Python (or $PYTHON), installs nothing and ends within 10 minutes.
# Logs, tables and the chart go to runs/gpu.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1

python=${PYTHON:-python3}
out=runs/gpu
deadline=580 # seconds; the rest of the 10 minutes is for stopping a stage that overruns
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

only=${1:-}
case $only in
"") ;;
tests | kernels | cards | models) shift ;;
*)
    echo "No stage is named $only; choose from tests, kernels, cards and models." >&2
    exit 2
    ;;
esac

found=$(timeout --kill-after=5 90 "$python" -c '
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"torch {torch.__version__} finds no GPU.")
print(f"torch {torch.__version__} on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}")
') || {
    echo "This needs an NVIDIA GPU, and a CUDA build of torch in $python (set PYTHON to use another)." >&2
    exit 1
}

echo "$found"

mkdir -p "$out" || exit 1
failures=()

# stage NAME SECONDS ARGUMENTS...: runs Python, stopping it and its ranks after SECONDS or at the deadline.
stage() {
    local name=$1 limit=$2 left=$((deadline - SECONDS))
    shift 2
    [[ -z $only || $only == "$name" ]] || return
    [[ -z $only ]] && ((limit < left)) || limit=$left
    if ((limit <= 0)); then # to timeout, 0 would mean no limit
        failures+=("$name: no time was left")
        return
    fi
    echo "== $name (at most $limit s)"
    # The log is a file and not a pipe, which a rank that outlived its stage could hold open.
    : >"$out/$name.log"
    timeout --kill-after=5 "$limit" "$python" "$@" >>"$out/$name.log" 2>&1 </dev/null &
    local pid=$! status=0
    trap 'kill "$pid"; exit 130' INT TERM
    tail --pid="$pid" -s 0.1 -n +1 -f "$out/$name.log" &
    wait "$pid" || status=$?
    wait
    case $status in
    0) ;;
    124 | 137) failures+=("$name: killed, or not done within $limit s") ;;
    *) failures+=("$name: exit status $status") ;;
    esac
}

stage tests 270 -m pytest -q -m "gpu or cuda" "$@"
stage kernels 60 -m benchmarks.kernels --device cuda "$@"
if [[ -n $only ]]; then
    stage cards "$deadline" -m benchmarks --device cuda --out "$out" "$@"
elif [[ $found != *" on 1 x "* ]]; then
    stage cards 90 -m benchmarks --device cuda --out "$out" time --precision bf16 --case 1x128 4x128
fi
# This one stops by itself, in time to print its tables.
stage models "$deadline" -m benchmarks.gpu --out "$out" --seconds "$((deadline - SECONDS - 10))" "$@"

if ((${#failures[@]})); then
    printf 'FAILED %s\n' "${failures[@]}" >&2
    exit 1
fi
echo "All passed in $SECONDS s; results are in $out."
