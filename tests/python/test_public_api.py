"""tests/public_api.txt is a snapshot of the public API. To regenerate it, run

UPDATE=1 python -m pytest tests/python/test_public_api.py -k snapshot
"""

import difflib
import os
import subprocess
import sys

import dlferry._operators
import public_api
import pytest

SNAPSHOT = public_api.ROOT / "tests/public_api.txt"


@pytest.mark.large
def test_public_api_matches_snapshot():
    actual = public_api.list_public_api()
    if os.environ.get("UPDATE") == "1":
        SNAPSHOT.write_text("".join(f"{line}\n" for line in actual))
    expected = SNAPSHOT.read_text().splitlines()
    diff = "\n".join(difflib.unified_diff(expected, actual, "snapshot", "actual", n=0, lineterm=""))
    assert not diff, f"the public API changed; rerun with UPDATE=1 if that is intended:\n{diff}"


@pytest.mark.large
def test_type_stubs_match_native_module(tmp_path):
    command = [
        sys.executable,
        "-m",
        "mypy.stubtest",
        "--concise",
        "--allowlist",
        "allowed",
        "dlferry._native",
    ]
    allowlist = [
        "__all__",
        # Python 3.11 supports the buffer protocol but does not expose `__buffer__`.
        "Tensor.__(release_)?buffer__",
        # These methods always raise. The stubs omit them so that a type checker rejects their use.
        f"Tensor.__({'|'.join(dlferry._operators.UNSUPPORTED_OPERATORS)})__",
        # A type slot does not expose a specific signature.
        "_StoredTensor.__call__",
    ]
    (tmp_path / "allowed").write_text("".join(f"(dlferry._native.{name})?\n" for name in allowlist))
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
