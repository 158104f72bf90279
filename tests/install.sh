#!/usr/bin/env bash
# Installs the last commit into fresh environments outside the checkout, and runs the commands there.
# Arguments choose the sources: wheel, git, or by default both.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

for source in ${@:-wheel git}; do
    echo "== $source"
    "${PYTHON:-python3}" -m venv "$source"
    pip="$source/bin/python -m pip --quiet"
    location="git+file://localhost$checkout"  # older pips want a host
    if [ "$source" = wheel ]; then
        $pip wheel --no-deps --wheel-dir dist "$location"
        location="file://$(ls "$work"/dist/*.whl)"
    fi

    $pip install --no-compile "grpo-ops @ $location"
    "$source/bin/grpo-ops" check
    if "$source/bin/grpo-ops" demo 2> error.txt || ! grep "install the 'demo' extra" error.txt; then
        echo "with torch alone, the demo must name its extra" >&2
        exit 1
    fi

    $pip install --no-compile "grpo-ops[demo] @ $location"
    "$source/bin/grpo-ops" demo --steps 1
    rm -rf "$source"
done
