# Shared by train.sh and evaluate.sh.
set -euo pipefail
root="$(dirname "${BASH_SOURCE[0]}")/.."
python="$root/.venv/bin/python"
[[ -x "$python" ]] || python=python
export THINKTRIM_SCRIPT="${BASH_SOURCE[0]}" # so that a copy's edits are not silently ignored

# pass VARIABLE FLAG: hands the variable on if it is set. The defaults live in configs/.
flags=()
pass() { [[ -z "${!1:-}" ]] || flags+=("$2=${!1}"); }

# use_gpus VARIABLE: shows the process only the GPUs that it lists, and counts them in `gpus`.
use_gpus() {
  local listed
  IFS=, read -ra listed <<<"${!1:-}"
  gpus=${#listed[@]}
  ((gpus == 0)) || export CUDA_VISIBLE_DEVICES="${!1}"
}

fail() { echo "error: $1" >&2; exit 2; }
