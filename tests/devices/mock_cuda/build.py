"""Builds mocks of the NVIDIA libraries that ONNX Runtime's CUDA provider needs.

The argument is a directory that contains the onnxruntime-gpu package. The libraries go where pip
would install NVIDIA's, except for the driver, which goes into the subdirectory `driver`.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
DRIVER = "libcuda.so.1"


def get_output(*command):
    return subprocess.check_output(command, text=True)


def get_functions_by_library(provider):
    """Maps each CUDA library that `provider` needs to the functions imported from it.

    NVIDIA uses the library name as the symbol version, except in the driver.
    """
    needed = re.findall(r"NEEDED\s+(libcu\S+)", get_output("objdump", "-p", provider))
    functions = {library: [] for library in needed}
    for symbol in get_output("nm", "-Du", "--just-symbols", provider).split():
        function, _, version = symbol.partition("@")
        if version in functions:
            functions[version].append(function)
        elif re.match("cu[A-Z]", function):
            functions[DRIVER].append(function)
    return functions


def make_stub(function):
    """Returns the C++ source of a stub that succeeds. The provider rejects a null handle."""
    if re.fullmatch(r"cublas\w*Create(_v2)?", function):
        return f'extern "C" int {function}(void **handle) {{ *handle = handle; return 0; }}\n'
    return f'extern "C" int {function}() {{ return 0; }}\n'


def build_library(path, functions, source_name=None, dependencies=()):
    source = (SOURCE_DIRECTORY / source_name).read_text() if source_name else ""
    stubs = [make_stub(name) for name in functions if not re.search(rf"\b{name}\(", source)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w") as versions:
        versions.write(f"{path.name} {{ global: *; }};")
        versions.flush()
        link = f"-Wl,-soname,{path.name},--version-script,{versions.name}"
        command = ["c++", "-std=c++17", "-shared", "-fPIC", "-I", SOURCE_DIRECTORY, link]
        command += ["-xc++", "-", "-xnone", *dependencies, "-o", path]
        subprocess.run(command, input=source + "".join(stubs), text=True, check=True)


if __name__ == "__main__":
    packages = Path(sys.argv[1])
    provider = packages / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    libraries = get_functions_by_library(provider)
    driver = packages / "driver" / DRIVER
    build_library(driver, libraries.pop(DRIVER), "driver.cpp")
    for library, functions in libraries.items():
        source = ("runtime.cpp", [driver]) if "cudart" in library else ()
        build_library(packages / "nvidia/cu13/lib" / library, functions, *source)
