#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from a git URL, each in a new environment
# outside the checkout, and checks that it trains there on the Numba kernels. The wheel goes in bare, so it must
# do without matplotlib, and the git URL with the plot extra. Takes a few minutes.
set -euo pipefail

repo=$(cd "$(dirname "$0")/.." && pwd)
commit=$(git -C "$repo" rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
export CUDA_VISIBLE_DEVICES= # Numba is the default on the CPU only.

new_environment() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/pip" install --quiet -c "$repo/constraints.txt" torch
}

check() {
    local name=$1 source=$2 kind=$3
    echo "== $name: $source"
    "$name/bin/pip" install --quiet -c "$repo/constraints.txt" "$source"
    "$name/bin/halfstep" train --nproc 2 --steps 60 --out "$name-run" | tee "$name.log"
    "$name/bin/python" - "$name.log" "$name-run" "$kind" <<'PYTHON'
import importlib.resources, pathlib, re, sys

log, run = pathlib.Path(sys.argv[1]).read_text(), pathlib.Path(sys.argv[2])
package = importlib.resources.files("halfstep")
assert pathlib.Path(str(package)).resolve().is_relative_to(pathlib.Path(sys.prefix).resolve()), package
assert (package / "py.typed").is_file(), "py.typed was not installed"
assert re.search(r"(?im)^\s*kernels\W+numba", log), "the summary does not show the Numba kernels"
if sys.argv[3] == "plot":
    assert (run / "loss.png").stat().st_size > 0, "there is no plot"
else:
    assert not (run / "loss.png").exists(), "a bare install brought matplotlib"
    assert "[plot]" in log, "nothing says how to get the plot"
# Knowing only how often each byte occurs gives about 3.2.
loss = float(re.search(r"held-out loss: (\S+)", log)[1])
assert loss < 2.6, f"the model did not learn: its held-out loss is {loss}"
PYTHON
    rm -rf "$name"
    echo "== $name: passed"
}

mkdir source
git -C "$repo" archive "$commit" | tar -x -C source
new_environment wheel
wheel/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
check wheel dist/halfstep-*.whl bare

new_environment git
check git "halfstep[plot] @ git+file://$repo@$commit" plot
