"""The C extension. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

C_FOLDER = Path("ops/opweave/kernels/c")

native = Extension(
    "opweave.kernels._native",
    sources=sorted(map(str, C_FOLDER.glob("*.c"))),
    depends=sorted(map(str, C_FOLDER.glob("*.h"))),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    libraries=["m"],
    py_limited_api=True,
    # No fused multiply-add, so that every CPU and the NumPy twins round alike.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"],
    # Without a compiler the install goes on, and the NumPy twins do the work.
    optional=True,
)

setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
