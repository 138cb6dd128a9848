"""Builds the optional C++ ops. The project's metadata is in pyproject.toml."""

import importlib.util
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("model_fn/kernels/src")
FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-DNDEBUG",
    "-fno-wrapv",
    "-fno-math-errno",
    "-ffp-contract=fast",
]


def tensorflow_flags() -> tuple[list[str], list[str]]:
    """Return the compile and link flags of tf.sysconfig, without the seconds of an import."""
    spec = importlib.util.find_spec("tensorflow")
    if spec is None or spec.origin is None:
        raise CompileError("TensorFlow is not installed")
    root = Path(spec.origin).parent
    compile_flags = ["-isystem", str(root / "include"), "-DEIGEN_MAX_ALIGN_BYTES=64"]
    library = "-ltensorflow_framework.2"
    if sys.platform != "darwin":
        library = "-l:libtensorflow_framework.so.2"
    return compile_flags, [f"-L{root}", library]


class BuildOps(build_ext):
    """Builds a library for tf.load_op_library, which Python itself never imports."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_suffix(".so"))

    def build_extension(self, ext: Extension) -> None:
        compile_flags, link_flags = tensorflow_flags()

        def compile_one(source: str) -> str:
            flags = [*FLAGS, "-D_GLIBCXX_USE_CXX11_ABI=1"]
            if Path(source).name == "ops.cc":
                # Nearly all of it is TensorFlow's headers, and none of it is hot.
                flags += [*compile_flags, "-O1"]
            return self.compiler.compile([source], self.build_temp, extra_postargs=flags)[0]

        slowest_first = sorted(ext.sources, key=lambda source: Path(source).name != "ops.cc")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, slowest_first))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=link_flags, target_lang="c++"
        )

    def copy_extensions_to_source(self) -> None:
        """Put the library in place by rename, so that no process loads half of it."""
        for ext in self.extensions:
            target = Path(self.get_ext_filename(ext.name))
            built = Path(self.build_lib, target)
            if built.exists():
                Path(shutil.copy(built, target.with_suffix(".new.so"))).replace(target)


setup(
    ext_modules=[
        Extension(
            "model_fn.kernels.libctr_ops",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.cc")),
            # Without a compiler the install goes on, and training uses stock ops.
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildOps},
)
