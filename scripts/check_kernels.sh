#!/usr/bin/env bash
# Builds the C kernels another way, under build/, and runs the tests that import them.
#   sanitizers   with AddressSanitizer and UBSan
#   arm64        cross-compiled, under qemu-user. Needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross, qemu-user, micromamba
set -euo pipefail
cd "$(dirname "$0")/.."
way=${1:?sanitizers or arm64}
out=$PWD/build/$way
export ORT_DISABLE_TELEMETRY=1 CI=true

build() {
  rm -rf "$out/source" "$out/lib"
  mkdir -p "$out/source"
  tar -c --exclude '*.so' --exclude '*.egg-info' pyproject.toml setup.py README.md ops server | tar -x -C "$out/source"
  .venv/bin/pip install -q --no-deps --no-compile --no-cache-dir --target "$out/lib" "$out/source"
  # An install goes on when the C kernels do not compile.
  test -f "$out/lib/opweave/kernels/_native.abi3.so"
}

case $way in
sanitizers)
  # Python's own flags make signed overflow wrap, which would hide it from UBSan.
  CFLAGS="-g -fno-wrapv -fno-omit-frame-pointer -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all" build
  # ASan must find libstdc++ at start, or onnxruntime's first exception aborts. Python leaks on purpose at exit.
  python=(env "LD_PRELOAD=$(cc -print-file-name=libasan.so) $(cc -print-file-name=libstdc++.so.6)" "PYTHONPATH=$out/lib"
    "ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1" UBSAN_OPTIONS=print_stacktrace=1 PYTHONMALLOC=malloc .venv/bin/python)
  ;;
arm64)
  [ -d "$out/python" ] || micromamba create -y -q --no-pyc -p "$out/python" -c conda-forge --platform linux-aarch64 python=3.11
  wheels=(.venv/bin/uv pip install -q --python .venv/bin/python --python-version 3.11 --python-platform aarch64-manylinux_2_28
    --only-binary :all: --target "$out/site")
  "${wheels[@]}" -r deploy/image/requirements.lock
  "${wheels[@]}" -c requirements-dev.lock pytest pytest-timeout hypothesis opencv-python-headless
  CC=aarch64-linux-gnu-gcc LDSHARED="aarch64-linux-gnu-gcc -shared" CFLAGS="-I$out/python/include/python3.11" build
  # onnxruntime crashes on an x86 /proc/cpuinfo, so the emulator's root describes the cores that it emulates.
  mkdir -p "$out/root/proc" && ln -sfn /usr/aarch64-linux-gnu/lib "$out/root/lib"
  core='processor\t: %d\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n'
  core+='CPU variant\t: 0x0\nCPU part\t: 0xd08\nCPU revision\t: 3\n\n'
  printf "$core" $(seq 0 $(($(nproc --all) - 1))) >"$out/root/proc/cpuinfo"
  # As sys.executable, this also emulates the Pythons that tests start.
  emulated=$out/python/bin/emulated
  printf '#!/bin/sh\nexec qemu-aarch64 -cpu cortex-a72 -L %q -0 "$0" %q "$@"\n' "$out/root" "$out/python/bin/python3.11" >"$emulated"
  chmod +x "$emulated"
  python=(env "PYTHONPATH=$out/lib:$out/site" "$emulated")
  ;;
*) echo "$way is neither sanitizers nor arm64" >&2 && exit 2 ;;
esac

"${python[@]}" -c "from opweave.kernels import _native; assert _native.__file__.startswith('$out/'), _native.__file__"
mapfile -t tests < <(grep -rlE '^from opweave\.kernels(\.\w+)* import' tests/engine tests/server/protocol --include 'test_*.py' | sort)
# A sanitizer ends the process, and with it whatever pytest has captured from its descriptors.
exec "${python[@]}" -m pytest -q --capture=sys "${tests[@]}" "${@:2}"
