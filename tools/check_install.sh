#!/usr/bin/env bash
# Installs the last commit as users would, outside the checkout, and runs the demo. Usage: $0 PYTHON...
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export NUMBA_CACHE_DIR="$work/kernels"

git clone --quiet "$repository" source
"$1" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source >/dev/null

site_of() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

for python in "$@"; do
    # torch takes gigabytes, so each Python installs it once, and lends it to the new environments.
    "$python" -m venv --clear lender
    lender/bin/pip install --quiet "$(grep '^torch==' source/requirements-dev.txt)"
    for given in dist/*.whl dist/*.tar.gz "git+file://$repository"; do
        "$python" -m venv --clear user
        user/bin/pip install --quiet --no-compile "$given"
        user/bin/python -m reprosum demo | grep '^np.add.at' >/dev/null
        site_of lender > "$(site_of user)/lent.pth"
        user/bin/python -m reprosum demo | grep '^torch.scatter_add' >/dev/null
        user/bin/python -c 'import reprosum.torch, reprosum._selftest as s; assert s.stored_hashes()'
        echo "ok: $(user/bin/python --version), $given, without and with torch"
    done
done
