import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from allocator_compat import get_include

SOURCES = Path(__file__).parent / "cpp"
TORCH = Path(torch.__file__).parent
#: conda keeps torch's headers in the environment's own folder.
TORCH_HEADERS = next(
    (path for path in (TORCH / "include", Path(sys.prefix, "include")) if (path / "c10").is_dir()),
    TORCH / "include",
)


def compiler(*arguments):
    """Without a compiler this fails, so that a run of the tests always covers the header."""
    cxx = shutil.which(os.environ.get("CXX", "c++"))
    assert cxx, "the header's tests need a C++ compiler; install one, or name it in CXX"
    standard = "-std=c++20" if torch.__version__ >= "2.14" else "-std=c++17"
    flags = [
        standard,
        "-Wall",
        "-Wextra",
        "-Werror",
        "-I",
        get_include(),
        "-isystem",
        TORCH_HEADERS,
    ]
    done = subprocess.run([cxx, *flags, *arguments], capture_output=True, text=True, timeout=550)
    assert done.returncode == 0, done.stderr


def cuda_headers():
    """From NVIDIA's wheels, or else a toolkit."""
    folders = [path for root in sys.path for path in Path(root).glob("nvidia/*/include")]
    if not any((folder / "crt" / "host_defines.h").exists() for folder in folders):
        folders = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")]
    assert folders[0].is_dir(), "pip install nvidia-cuda-runtime nvidia-cuda-crt nvidia-cuda-cccl"
    return [word for path in folders for word in ("-isystem", path, "-isystem", path / "cccl")]


def test_it_compiles_against_this_torch_with_no_macro():
    compiler(*cuda_headers(), "-fsyntax-only", SOURCES / "real_api.cpp")


@pytest.fixture(scope="module")
def logic(tmp_path_factory):
    program = tmp_path_factory.mktemp("cpp") / "logic"
    libraries = (TORCH / "lib" / "libc10.so").resolve().parent  # conda's has its libstdc++ too
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    link = ["-pthread", "-L", libraries, f"-Wl,-rpath,{libraries}", "-lc10"]
    compiler(abi, SOURCES / "logic.cpp", "-o", program, *link, "-Wl,--allow-shlib-undefined")
    return program


@pytest.mark.parametrize(
    "case", ["eras", "pages", "no_gap", "threads", "no_deadlock", "lifetime", "errors"]
)
def test_its_logic_on_a_fake_allocator(logic, case):
    done = subprocess.run([logic, case], capture_output=True, text=True, timeout=300)
    assert done.stdout == "passed\n", done.stderr


def test_the_command_prints_the_folder_for_cmake(cli):
    status, output, _ = cli("include")
    assert status == 0 and Path(output.strip(), "allocator_compat.h").is_file()
