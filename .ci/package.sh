#!/usr/bin/env bash
# Builds the sdist and the wheel, audits them, and installs them as users would: into clean environments outside
# the checkout. Usage: package.sh [wheel] [sdist] [git]. The wheel is built by CC, and the sdist by CLANG.
set -euo pipefail
unset PYTHONPATH TOLVA_SYMBOLS
export PIP_DISABLE_PIP_VERSION_CHECK=1

readonly MOST_WHEEL_BYTES=3000000
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# install REQUIREMENT...: into a new environment, user/.
install() {
  python -m venv --clear --without-pip user
  python -m pip --python user/bin/python install --quiet --no-compile "$@"
}

try_installed() {
  user/bin/python -m tolva.demo | grep "read correctly"
  user/bin/tolva devices
  user/bin/python -m tolva check "$root/python/tolva/data/digits.onnx" --precision bfloat16 | tail -n 1
  package=$(user/bin/python -c 'import tolva; print(tolva.__path__[0])')
  ls "$package"/{py.typed,_core.pyi,ops.pyi} >/dev/null
  include=$(user/bin/python -c 'import tolva; print(tolva.get_include())')
  cc -fsyntax-only -I"$include" "$root/docs/examples/scaling_delegate.c"
  cc -fsyntax-only "$include/tolva/tolva.h"
  user/bin/python -c 'import numpy, tolva; print("tolva", tolva.__version__, "runs on NumPy", numpy.__version__)'
}

check_wheel() {
  python -m pip wheel --quiet --no-deps --no-cache-dir --wheel-dir built dist/*.tar.gz
  auditwheel repair --wheel-dir dist built/*.whl 2>&1 | tail -n 1
  abi3audit --strict --summary dist/*-cp311-abi3-manylinux*.whl
  bytes=$(wc -c <dist/*.whl)
  echo "the wheel has $bytes bytes"
  [ "$bytes" -lt $MOST_WHEEL_BYTES ]

  install dist/*.whl pytest
  try_installed
  echo "def test_digits(tolva_check): tolva_check('$package/data/digits.onnx')" >test_user.py
  user/bin/pytest --quiet test_user.py

  if python -c 'import sys; sys.exit(sys.version_info >= (3, 13))'; then # Later Pythons need a later NumPy.
    # shellcheck disable=SC2046 # one word for each requirement
    install dist/*.whl $(sed -n 's/^dependencies = //p' "$root/pyproject.toml" | tr -d '[]",' | tr '>' '=')
    try_installed
  fi
}

check_sdist() {
  CC=${CLANG:-clang} install --no-cache-dir dist/*.tar.gz
  try_installed
}

check_git() {
  if [ ! -e "$root/.git" ]; then
    echo "not checked: this copy of the source is no git repository"
    return
  fi
  install --no-cache-dir "git+file://$root"
  try_installed
}

# A list of files from an earlier build would hide a gap in MANIFEST.in.
rm -rf "$root"/python/*.egg-info
python -m build --sdist --outdir dist "$root" >sdist.log 2>&1 || { cat sdist.log && exit 1; }
for check in ${*:-wheel sdist git}; do
  echo "== $check"
  "check_$check"
done
mkdir -p "$root/dist"
cp dist/* "$root/dist"
