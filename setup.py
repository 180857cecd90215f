"""Builds the native library. It uses neither Python's headers nor torch's, and the install goes on without it."""

from glob import glob

from setuptools import Extension, setup

native = Extension(
    "shardwise.kernels._native",
    sources=sorted(glob("src/shardwise/kernels/csrc/**/*.c", recursive=True)),
    depends=sorted(glob("src/shardwise/kernels/csrc/**/*.h", recursive=True)),
    # No fused multiply-add, so that every instruction set rounds alike. Python's own -g would slow the build.
    extra_compile_args=["-std=gnu11", "-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"],
    libraries=["m"],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[native], options={"bdist_wheel": {"py_limited_api": "cp311"}})
