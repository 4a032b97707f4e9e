"""Builds the CPU kernels: plain C libraries, one per instruction set. Without a compiler the install goes on."""

import os
import platform
import shutil
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

SOURCES = Path("unmask/kernels/cpu/csrc")
# Fusing a multiply and an add only within one expression keeps rounding the same wherever that expression is inlined.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=on", "-fno-math-errno", "-fvisibility=hidden", "-Wno-psabi"]
BUILDS = {"portable": []}
# A variant adds dot instructions to a build. It compiles only this file again, and shares the other objects.
DOT, VARIANT_OF = SOURCES / "dot.c", {}
if platform.machine() == "x86_64":
    BUILDS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    BUILDS["avx512"] = [*BUILDS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    BUILDS["avx_vnni"] = [*BUILDS["avx2"], "-mavxvnni"]
    BUILDS["avx512_vnni"] = [*BUILDS["avx512"], "-mavx512vnni"]
    BUILDS["avx512_bf16"] = [*BUILDS["avx512_vnni"], "-mavx512bf16"]
    VARIANT_OF = {"avx_vnni": "avx2", "avx512_vnni": "avx512", "avx512_bf16": "avx512"}
elif platform.machine() in ("aarch64", "arm64"):
    BUILDS["neon_dot"] = ["-march=armv8.2-a+dotprod"]
    VARIANT_OF = {"neon_dot": "portable"}


class BuildKernels(build_ext):
    def get_ext_filename(self, fullname):
        return os.path.join(*fullname.split(".")) + ".so"  # not tied to a version of Python

    def build_extensions(self):
        self.parallel, self.force = None, True  # a variant needs the objects of the build before it
        openmp = ["-fopenmp"] if self.has_openmp() else []
        for extension in self.extensions:
            extension.extra_compile_args += openmp
            extension.extra_link_args += openmp
        super().build_extensions()

    def build_extension(self, extension):
        build, temp = extension.name.rpartition(".lib")[2], self.build_temp
        if build in VARIANT_OF:
            shared = [source for source in extension.sources if source != DOT.as_posix()]
            extension.extra_objects = self.compiler.object_filenames(shared, output_dir=f"{temp}/{VARIANT_OF[build]}")
            extension.sources = [DOT.as_posix()]
        self.build_temp = f"{temp}/{build}"
        try:
            super().build_extension(extension)
        finally:
            self.build_temp = temp

    def has_openmp(self):
        if platform.system() == "Darwin":  # torch ships a runtime there that aborts when a second one is loaded
            return False
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text("#include <omp.h>\nint probe(void) { return omp_get_thread_num(); }\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=["-fopenmp"])
                self.compiler.link_shared_object(objects, "probe.so", folder, extra_postargs=["-fopenmp"])
            except (CCompilerError, ExecError):
                return False
        return True

    def copy_file(self, source, target, **_):
        """Replaces a library in one step, so that a process which is starting never loads half of one."""
        os.replace(shutil.copy(source, f"{target}.{os.getpid()}.so"), target)
        return target, True


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"unmask.kernels.cpu.lib{build}",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            extra_compile_args=FLAGS + flags,
            libraries=["m"],
            optional=True,
        )
        for build, flags in BUILDS.items()
    ],
)
