"""Builds the optional kernels. Without a C++ compiler the same kernels run in torch, more slowly."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

NATIVE = Path("unet_star/native")
FLAGS = ["-O3", "-g0", "-std=gnu++17", "-fno-wrapv", "-fno-trapping-math"]
# Threads and vectors, vectors alone, neither. On macOS a second OpenMP runtime beside torch's aborts the process.
OPENMP = [["-fopenmp"], ["-fopenmp-simd"], []][sys.platform == "darwin" :]


class BuildKernels(build_ext):
    def build_extension(self, extension):
        for openmp in OPENMP:
            extension.extra_compile_args, extension.extra_link_args = FLAGS + openmp, openmp
            try:
                super().build_extension(extension)
                break
            except (CompileError, LinkError):
                if not openmp:
                    raise


kernels = Extension(
    "unet_star.native._compiled",
    sorted(map(str, NATIVE.glob("*.cpp"))),
    depends=sorted(map(str, NATIVE.glob("*.h"))),
    optional=True,
)
setup(ext_modules=[kernels], cmdclass={"build_ext": BuildKernels})
