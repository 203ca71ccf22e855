"""Builds the native kernels with CMake and Ninja. Everything else about the package is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        output = Path(self.get_ext_fullpath("opdkern._native")).resolve().parent
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": output,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # --fresh: a cache from an earlier build points into a build environment that pip has deleted.
        configure = ["--fresh", "-G", "Ninja", "-S", str(Path(__file__).parent), "-B", self.build_temp, *defines]
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


# CMake builds the CUDA module only where it finds nvcc.
extensions = [Extension("opdkern._native", sources=[]), Extension("opdkern._cuda", sources=[], optional=True)]
# The kernels use GCC's and Clang's vector extensions, so Windows gets the portable back end.
setup(ext_modules=[] if sys.platform == "win32" else extensions, cmdclass={"build_ext": CMakeBuild})
