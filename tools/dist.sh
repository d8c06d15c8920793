#!/bin/bash
# Builds a release into dist/: a manylinux_2_28 wheel, and an archive of the same binary with its man
# pages, licence and notices. It needs Rust, Python and binutils.
# Usage: [PROFILE=dev] tools/dist.sh
set -euo pipefail
cd "$(dirname "$0")/.."

# zig links against glibc 2.28 whatever this machine has, and links libzmq's C++ library statically.
tools=${XDG_CACHE_HOME:-$HOME/.cache}/moriio-proxy/dist
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet maturin==1.17.0 ziglang==0.17.1

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
# maturin refuses a binary that needs a newer glibc than its tag says.
PATH=$tools/bin:$PATH maturin build --zig --compatibility manylinux_2_28 --auditwheel check \
    --profile "${PROFILE:-dist}" --out "$stage/out"
python3 -m zipfile --extract "$stage"/out/*.whl "$stage/wheel"

# Laid out as /usr/local is.
prefix=$stage/prefix
binary=$prefix/bin/moriio-proxy
install -D "$stage"/wheel/*.data/scripts/moriio-proxy "$binary"
install -D -m 644 -t "$prefix/share/doc/moriio-proxy" LICENSE THIRD-PARTY-NOTICES.md
"$binary" man "$prefix/share/man/man1"
name=$("$binary" --version | tr ' ' -)-linux-$(uname -m)
# Files only, so that unpacking changes no mode or owner of a folder that is already there.
(cd "$prefix" && find bin share -type f | sort |
    tar --create --gzip --owner 0 --group 0 --mode u+w,go=rX --files-from - --file "$stage/out/$name.tar.gz")

mkdir -p dist
cp -v "$stage"/out/* dist/
echo "The newest symbol is from $(objdump -T "$binary" | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -1)."
