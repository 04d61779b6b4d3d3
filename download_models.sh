#!/usr/bin/env bash
# Fetches the L1 and R1-Distill models into models/. Others: --models OWNER/NAME ...
set -euo pipefail
python="$(dirname "${BASH_SOURCE[0]}")/.venv/bin/python"
[[ -x "$python" ]] || python=python
THINKTRIM_SCRIPT="${BASH_SOURCE[0]}" exec "$python" -m thinktrim download models "$@"
