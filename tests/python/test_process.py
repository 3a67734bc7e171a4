"""Tests behavior that needs a separate process: imports, exit, leaks and the command."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import dlferry
import pytest
from common import EXAMPLE, run_python_subprocess


def test_import_does_not_load_optional_dependencies():
    code = """
        import sys, dlferry
        dlferry.decode(dlferry.encode(b"abc"))
        print(sorted({"numpy", "onnx", "onnxruntime", "ml_dtypes"} & sys.modules.keys()))
        print("libonnxruntime" in open("/proc/self/maps").read())
    """
    assert run_python_subprocess(code).split() == ["[]", "False"]


@pytest.mark.parametrize(("value", "expected"), [(None, "1"), ("", "1"), ("x", "1"), ("0", "0")])
def test_telemetry_is_disabled_by_default(value, expected):
    # An invalid ORT_DYLIB_PATH prevents ONNX Runtime from starting.
    code = f"""
        import os, threading
        def set_variable(value={value!r}):
            os.environ["ORT_DISABLE_TELEMETRY"] = value or ""
            if value is None:
                del os.environ["ORT_DISABLE_TELEMETRY"]
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        set_variable()
        import dlferry
        print(os.environ["ORT_DISABLE_TELEMETRY"])
        set_variable()
        try:
            dlferry.Session(b"")
        except dlferry.Error as error:
            print("nowhere" in str(error), os.environ["ORT_DISABLE_TELEMETRY"])
    """
    output = run_python_subprocess(code, env=os.environ | {"ORT_DYLIB_PATH": "nowhere"})
    assert output.split() == [expected, "True", expected]


@pytest.mark.parametrize(
    "order",
    [
        ["create_dlferry_session", "create_onnxruntime_session"],
        ["create_onnxruntime_session", "create_dlferry_session"],
    ],
)
def test_import_is_independent_of_onnxruntime_import_order(order):
    code = """
        import sys, numpy as np
        def create_dlferry_session():
            import dlferry
            return dlferry.Session(sys.argv[1])
        def create_onnxruntime_session():
            import onnxruntime
            return onnxruntime.InferenceSession(sys.argv[1])
        sessions = [globals()[name]() for name in sys.argv[2:]]
        outputs = [session.run(None, {"x": [[1, 2, 3]]})[0] for session in sessions]
        print([np.asarray(output).tolist() for output in outputs])
    """
    env = {
        name: value for name, value in os.environ.items() if name not in ("DLFERRY_PYTHON", "PATH")
    }
    assert run_python_subprocess(code, EXAMPLE / "model.onnx", *order, env=env) == str(
        [[[14.5, 0.0]]] * 2
    )


def test_deleter_releases_reference_on_native_thread():
    code = """
        import ctypes as c, sys, numpy as np, dlferry, mock_dlpack as mock
        libc = c.CDLL(None)
        for source in [np.arange(3), bytearray(3)]:
            before = sys.getrefcount(source)
            managed = mock.consume_capsule(dlferry.as_tensor(source).__dlpack__(max_version=(1, 0)))
            while_exported, thread = sys.getrefcount(source), c.c_ulong()
            libc.pthread_create(c.byref(thread), None, managed.deleter, c.byref(managed))
            libc.pthread_join(thread, None)
            print(while_exported - before, sys.getrefcount(source) - before)
    """
    assert run_python_subprocess(code).split() == ["1", "0"] * 2


def test_interpreter_exits_with_live_tensors_and_late_deleters():
    code = """
        import ctypes as c, threading, numpy as np, torch, dlferry, mock_dlpack as mock
        from common import create_negate_session
        session = create_negate_session()
        sources = [np.ones(3, "f4"), bytearray(3), torch.ones(3), session.run(None, {"x": [1]})[0]]
        alive = [[dlferry.as_tensor(x), torch.from_dlpack(dlferry.as_tensor(x))] for x in sources]
        alive += [alive, dlferry.as_tensor(sources[0]).__dlpack__()]
        for x in sources:
            # The C library calls these deleters after the interpreter has been finalized.
            managed = mock.consume_capsule(dlferry.as_tensor(x).__dlpack__(max_version=(1, 0)))
            getattr(c.CDLL(None), "__cxa_atexit")(managed.deleter, c.byref(managed), None)
        print("done")
    """
    assert run_python_subprocess(code) == "done"


def test_dlpack_exchange_leaks_no_references_or_memory():
    """Leaking 8 bytes per round trip, or 24 per capsule, would exceed the 1 MiB limit."""
    code = """
        import resource, sys, numpy as np, dlferry
        array, raw = np.arange(4.0), bytearray(8)
        def exchange_tensors(times):
            for _ in range(times):
                np.from_dlpack(dlferry.from_dlpack(array))
            for _ in range(times // 4):
                dlferry.from_dlpack(dlferry.as_tensor(raw).__dlpack__())
                shared = dlferry.from_dlpack(array).numpy()
                dlferry.from_dlpack(shared).__dlpack__(max_version=(1, 0))
        def get_reference_counts():
            return [sys.getrefcount(x) for x in (array, raw, dlferry.Tensor, np.ndarray)]
        def get_resident_bytes():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        exchange_tensors(1000)
        counts, memory = get_reference_counts(), get_resident_bytes()
        exchange_tensors(200_000)
        print(get_reference_counts() == counts, get_resident_bytes() - memory < 1 << 20)
    """
    assert run_python_subprocess(code) == "True True"


def test_package_installs_dlferry_command():
    def run_command(*arguments):
        program = Path(sys.executable).with_name("dlferry")
        return subprocess.run([program, *arguments], capture_output=True, text=True)

    runtime = json.loads(run_command("runtime", "--json").stdout)
    assert runtime["origin"] == "python" and runtime["path"].startswith(sys.prefix)
    assert "y: ok" in run_command("run", EXAMPLE / "model.onnx", "--test-data", EXAMPLE).stdout
    assert [run_command("inspect", "gone").returncode, run_command("nonsense").returncode] == [1, 2]


def test_public_names_have_docstrings():
    for name in set(dlferry.__all__) - {"__version__"}:
        item = getattr(dlferry, name)
        members = (
            [member for key, member in vars(item).items() if key[0] != "_"]
            if inspect.isclass(item)
            else []
        )
        assert all(documented.__doc__ for documented in [item, *members]), name
