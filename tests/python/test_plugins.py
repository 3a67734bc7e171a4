"""Tests loading an execution provider plugin."""

import subprocess
import sys

FORKING_LIBRARY = """
#include <sys/wait.h>
#include <unistd.h>

__attribute__((constructor)) static void fork_and_wait(void) {
    pid_t child = fork();
    if (child == 0) _exit(0);
    waitpid(child, 0, 0);
}
"""


def test_register_provider_returns_if_plugin_forks_while_loading(tmp_path):
    library = tmp_path / "libforking.so"
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compiler, input=FORKING_LIBRARY, text=True, check=True)
    code = "import sys, dlferry; dlferry.register_provider('forking', sys.argv[1])"
    result = subprocess.run(
        [sys.executable, "-c", code, library], capture_output=True, text=True, timeout=120
    )
    assert "CreateEpFactories" in result.stderr
