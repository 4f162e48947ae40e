#!/usr/bin/env bash
# Runs the NumPy part of the selftest on aarch64 under qemu-user, on Debian 12. Usage: $0 FOLDER
set -euo pipefail
command -v qemu-aarch64 >/dev/null || { echo "install Debian's qemu-user first" >&2; exit 1; }
mkdir -p "$1"/{debs,lists/partial,root}
folder=$(cd "$1" && pwd)
cd "$(dirname "$0")/.."

if [ ! -e "$folder/ready" ]; then
    apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::Lists="$folder/lists"
        -oDir::Cache::pkgcache= -oDir::Cache::srcpkgcache= -oDir::State::status=/dev/null)
    "${apt[@]}" update
    (cd "$folder/debs" && "${apt[@]}" download python3.11-minimal libpython3.11-minimal \
        libpython3.11-stdlib libc6 libgcc-s1 libstdc++6 libexpat1 zlib1g libffi8 libssl3 libbz2-1.0 liblzma5)
    for package in "$folder"/debs/*.deb; do dpkg -x "$package" "$folder/root"; done
    "${PYTHON:-python3}" -m pip install --quiet --target "$folder/site" --only-binary :all: \
        --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 $(grep -E '^(numpy|numba|llvmlite|tqdm)==' requirements-dev.txt)
    touch "$folder/ready"
fi

env -u OPENBLAS_CORETYPE PYTHONHOME="$folder/root/usr" PYTHONPATH="$folder/site" NUMBA_CACHE_DIR="$folder/cache" \
    qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" "$folder/root/usr/bin/python3.11" -s -m reprosum selftest
