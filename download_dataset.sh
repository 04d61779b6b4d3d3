#!/usr/bin/env bash
# Fetches MATH, MATH-500 and AIME into data/. Others: --datasets OWNER/NAME ...
set -euo pipefail
python="$(dirname "${BASH_SOURCE[0]}")/.venv/bin/python"
[[ -x "$python" ]] || python=python
THINKTRIM_SCRIPT="${BASH_SOURCE[0]}" exec "$python" -m thinktrim download data "$@"
