#!/usr/bin/env bash
# Installs the last commit as users would, outside the checkout, and runs it. Usage: $0 PYTHON...
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export NUMBA_CACHE_DIR="$work/kernels"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

install() { "$1/bin/pip" install --quiet --no-compile "${@:2}"; }
site_of() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

# The demo's table must have the peer's row, and one distinct result in ours.
demo_beside() {
    user/bin/python -m reprosum demo > demo.txt
    grep -q "^$1 " demo.txt
    grep -Eq '^reprosum.scatter_add +1 ' demo.txt
}

git clone --quiet "$repository" source
"$1" -m venv builder
install builder build
builder/bin/python -m build --outdir dist source > build.txt 2>&1 || { cat build.txt; exit 1; }
wheel=$(echo "$work"/dist/*.whl)

for python in "$@"; do
    # torch takes gigabytes, so each Python installs it once, and lends it to the new environments.
    "$python" -m venv --clear lender
    install lender "$(grep '^torch==' source/requirements-dev.txt)"
    for url in "file://$wheel" "file://$(echo "$work"/dist/*.tar.gz)" "git+file://localhost$repository"; do
        "$python" -m venv --clear user
        install user "reprosum @ $url"
        demo_beside np.add.at
        site_of lender > "$(site_of user)/lent.pth"
        install user "reprosum[torch] @ $url"
        demo_beside torch.scatter_add
        user/bin/python -c 'import reprosum.torch, reprosum._selftest as s; assert s.stored_hashes()'
        echo "ok: $(user/bin/python --version), ${url##*/}, without and with torch"
    done
done

# The oldest versions that pyproject.toml allows. The CUDA extras' is the one that the tests use.
rm -rf lender
oldest=$("$1" -c '
import tomllib
project = tomllib.load(open("source/pyproject.toml", "rb"))["project"]
extras = project["optional-dependencies"]
print(*[each.replace(">=", "==") for each in project["dependencies"] + extras["torch"] + extras["dask"]])')
read -ra pins <<< "$oldest"
"$1" -m venv --clear user
install user "$wheel" "${pins[@]}"
demo_beside torch.scatter_add
user/bin/python -m reprosum selftest
user/bin/python -c '
import dask.array as da, reprosum
assert reprosum.sum(da.from_array([1e16, 1.0, -1e16], chunks=2)).compute() == 1'
echo "ok: $oldest"
