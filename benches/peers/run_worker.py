"""Runs one implementation's session in a separate process, to isolate its memory usage.

    python run_worker.py IMPLEMENTATION WORK MODEL THREADS [CACHE]

The process prints its startup and first-run metrics. Each line on stdin is a number of runs to
time. At EOF it prints its peak memory and a hash of its last outputs.
"""

import hashlib
import importlib
import json
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Step = Callable[[], list[Any]]
RNG = np.random.default_rng(0)
EXAMPLE = Path(__file__).parents[2] / "docs/example/model.onnx"


def open_session(
    implementation: str, model: str | Path, threads: int, cache: str | None = None
) -> Any:
    if implementation == "dlferry":
        import dlferry

        return dlferry.Session(model, threads=threads, cache=cache)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # TensorScatter would log each copy of a cache.
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options)


def make_token_feeds(batch: int, length: int) -> dict[str, Any]:
    ids = RNG.integers(1, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def make_feeds(work: str) -> dict[str, Any]:
    match work.split():
        case ["minilm", batch]:
            token_feeds = make_token_feeds(int(batch), 128)
            return token_feeds | {"token_type_ids": token_feeds["input_ids"] % 2}
        case ["resnet50"]:
            return {"pixel_values": RNG.random((8, 3, 224, 224), np.float32)}
        case ["tokens", length]:
            return make_token_feeds(1, int(length))
        case ["piper"]:
            # The noise scales are 0, so that outputs are deterministic and comparable.
            scales = np.array([0, 1, 0], np.float32)
            phonemes = RNG.integers(1, 100, (1, 60))
            return {"input": phonemes, "input_lengths": np.array([60]), "scales": scales}
        case ["frame"]:
            return {"x": RNG.integers(0, 256, (1080, 1920, 3), np.uint8)}
        case ["neg"]:
            return {"x": RNG.random(16 << 20, np.float32)}
        case ["inputs", count, *_]:
            return {f"x{index}": RNG.random((1, 8), np.float32) for index in range(int(count))}
    raise ValueError(work)


def make_repeat_step(session: Any, feed: dict[str, Any], converts_to_numpy: bool) -> Step:
    if converts_to_numpy:
        return lambda: list(map(np.from_dlpack, session.run(None, feed)))
    return lambda: session.run(None, feed)


def make_concat_step(session: Any) -> Step:
    """Returns a step that appends 16 KiB to the previous step's output."""
    row, outputs = RNG.random((1, 4096), np.float32), [RNG.random((2048, 4096), np.float32)]

    def run_step() -> list[Any]:
        outputs[:] = session.run(None, {"past": outputs[0], "row": row})
        return outputs

    return run_step


def make_sessions_step(sessions: list[Any]) -> Step:
    """Returns a step that runs each minilm session once, on 32 tokens."""
    feed = make_token_feeds(1, 32)
    feed["token_type_ids"] = feed["input_ids"] % 2
    return lambda: [session.run(None, feed)[0] for session in sessions]


def make_alternating_step(session: Any, library_name: str, *package_directories: str) -> Step:
    """Returns a step that runs minilm, and then computes two matrix products with the library."""
    sys.path.extend(package_directories)
    matrix = importlib.import_module(library_name).asarray(RNG.random((512, 512), np.float32))
    run_session = make_sessions_step([session])
    return lambda: [*run_session(), matrix @ matrix @ matrix]


def make_rapidocr_step(implementation: str) -> Step:
    """Returns a step in which unmodified rapidocr, with its three models, reads a small image."""
    if implementation == "dlferry":
        importlib.import_module("dlferry.onnxruntime").install()
    import cv2
    from rapidocr import RapidOCR

    lines = ["The ferry leaves", "at 12:45 from", "pier number 7"]
    image = np.full((240, 320, 3), 255, np.uint8)
    for index, line in enumerate(lines):
        cv2.putText(image, line, (20, 60 + 70 * index), cv2.FONT_HERSHEY_SIMPLEX, 1, (0, 0, 0), 2)
    engine = RapidOCR(params={"Global.log_level": "error"})

    def run_step() -> list[Any]:
        result = engine(image)
        assert len(result.txts) == len(lines)
        return [np.ascontiguousarray(result.boxes), result.scores]

    return run_step


def make_decode_step(implementation: str, session: Any, token_count: int) -> Step:
    """Returns a step that decodes `token_count` tokens after a prompt, and returns the tokens."""
    inputs = session.inputs if implementation == "dlferry" else session.get_inputs()
    caches = {info.name: np.zeros(info.shape, np.float32) for info in inputs[2:]}
    pairs = {name: name.replace("past.", "present.") for name in caches}

    def run_in_place(feed: dict[str, Any]) -> Any:
        return session.run(["logits"], feed | caches, in_place=pairs)[0].numpy()

    def run_with_feedback(feed: dict[str, Any]) -> Any:
        logits, *presents = session.run(None, feed | caches)
        caches.update(zip(caches, presents, strict=True))
        return logits

    def run_with_binding(feed: dict[str, Any]) -> Any:
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        session.run_with_iobinding(binding)
        return logits

    if implementation == "binding":
        from onnxruntime import OrtValue

        binding, logits = session.io_binding(), np.empty(session.get_outputs()[0].shape, np.float32)
        binding.bind_ortvalue_output("logits", OrtValue.ortvalue_from_numpy(logits))
        for past, present in pairs.items():
            value = OrtValue.ortvalue_from_numpy(caches[past])
            binding.bind_ortvalue_input(past, value)
            binding.bind_ortvalue_output(present, value)
    run = {"dlferry": run_in_place, "onnxruntime": run_with_feedback, "binding": run_with_binding}[
        implementation
    ]
    prompt = RNG.integers(1000, 20000, 16).tolist()

    def run_step() -> list[Any]:
        text, position = list(prompt), 0
        for _ in range(token_count):
            feed = {"tokens": np.array([text[position:]]), "position": np.array([position])}
            position = len(text)
            text.append(int(run(feed).argmax()))
        return [np.array(text)]

    return run_step


def read_memory_bytes(field: str) -> int:
    status_match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert status_match
    return int(status_match[1]) << 10


def print_metrics(**metrics: object) -> None:
    print(json.dumps(metrics), flush=True)


def main(
    implementation: str, work: str, model: str, threads: str, cache: str | None = None
) -> None:
    # Loading and initializing ONNX Runtime does not depend on the model, so it is not timed.
    open_session(implementation, EXAMPLE, 1)
    private, started, cpu_start = (
        read_memory_bytes("RssAnon"),
        time.perf_counter(),
        time.process_time(),
    )
    session = open_session(implementation, model, int(threads), cache)
    start = {
        "start": time.perf_counter() - started,
        "start_cpu": time.process_time() - cpu_start,
        "private": read_memory_bytes("RssAnon") - private,
    }
    kind, *arguments = work.split(maxsplit=2)
    if kind == "concat":
        step = make_concat_step(session)
    elif kind == "decode":
        step = make_decode_step(implementation, session, int(arguments[0]))
    elif kind == "sessions":
        others = [
            open_session(implementation, model, int(threads)) for _ in range(int(arguments[0]) - 1)
        ]
        step = make_sessions_step([session, *others])
    elif kind == "rapidocr":
        step = make_rapidocr_step(implementation)
    elif kind == "alternate":
        step = make_alternating_step(session, *arguments)
    else:
        step = make_repeat_step(
            session, make_feeds(work), implementation == "dlferry" and work.endswith("numpy")
        )

    started = time.perf_counter()
    step()
    print_metrics(**start, first=time.perf_counter() - started)
    for line in sys.stdin:
        calls, started = int(line), time.perf_counter()
        for _ in range(calls):
            step()
        print_metrics(seconds=(time.perf_counter() - started) / calls)
    digest = hashlib.sha256()
    for output in step():
        digest.update(np.asarray(output).data)
    print_metrics(peak=read_memory_bytes("VmHWM"), digest=digest.hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
