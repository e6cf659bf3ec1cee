"""The packages, and compiler settings for the Cython modules. Everything else is in pyproject.toml."""

import os
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_namespace_packages, setup

# Memoryviews joined the limited API in 3.11, so one wheel serves that and every later Python.
LIMITED_API = sys.version_info >= (3, 11)
POSIX_ONLY = {"ring", "pipe_pump"}
LINUX_ONLY = {"spi_poll", "resample"}
# The simulated devices, in hw_sim/devices.
LINUX_64_ONLY = {"state", "preload"}
# Cython's code for memoryviews is most of each module, so it is generated and compiled once.
SHARED = "cython_ext._cyutility"

# No fused multiply-add: x86-64 and Arm must round alike for their labels to agree.
FLAGS = [] if sys.platform == "win32" else ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno"]
# preload is for LD_PRELOAD: the linker drops what its exports do not reach, and so every use of Python.
OWN_FLAGS = {
    "preload": ["-ffunction-sections", "-fdata-sections", "-Wno-unused-function"],
    "state": ["-Wno-unused-function"],
}
LINK_FLAGS = {
    "preload": ["hw_sim/devices/preload.ld", "-Wl,--gc-sections,--no-undefined", "-pthread", "-ldl", "-lm"],
    "state": ["-pthread"],
}


def builds_here(module: str) -> bool:
    if module in LINUX_64_ONLY:
        return sysconfig.get_platform() in ("linux-x86_64", "linux-aarch64")
    if module in LINUX_ONLY:
        return sys.platform == "linux"
    return module not in POSIX_ONLY or sys.platform != "win32"


def extension(module: str, source: str) -> Extension:
    name = module.rpartition(".")[2]
    return Extension(
        module,
        [source],
        extra_compile_args=FLAGS + OWN_FLAGS.get(name, []),
        extra_link_args=LINK_FLAGS.get(name, []),
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if LIMITED_API else [],
        py_limited_api=LIMITED_API,
    )


extensions = [extension(SHARED, "build/cython/_cyutility.c")] + [
    extension(".".join(source.with_suffix("").parts), source.as_posix())
    for folder in ("cython_ext", "hw_sim/devices")
    for source in sorted(Path(folder).glob("*.pyx"))
    if builds_here(source.stem)
]

setup(
    packages=[
        *find_namespace_packages(include=["cython_ext", "edge*", "hw_sim*", "host*"], exclude=["*.native"]),
        "polarpulse_models",
    ],
    package_dir={"polarpulse_models": "models"},
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        shared_utility_qualified_name=SHARED,
        compiler_directives={
            "language_level": 3,
            "boundscheck": False,
            "wraparound": False,
            "initializedcheck": False,
            "cdivision": True,
            "auto_pickle": False,
        },
    ),
    options={
        "build_ext": {"parallel": os.cpu_count()},
        "bdist_wheel": {"py_limited_api": "cp311"} if LIMITED_API else {},
    },
)
