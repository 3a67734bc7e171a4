"""Simplifies a model with onnxsim, whose constant folder runs its nodes through dlferry.

python onnxsim_executor.py model.onnx simplified.onnx
"""

import argparse

import dlferry
import onnx
from onnxsim import onnx_simplifier  # type: ignore[import-untyped]


class Executor(onnx_simplifier.PyModelExecutor):  # type: ignore[misc]
    """Runs the small models that onnxsim passes, with serialized input and output tensors."""

    run_count = 0

    def Run(self, model_str: bytes, inputs_str: list[bytes]) -> list[bytes]:
        session = dlferry.Session(model_str, threads=1, optimize="none")
        inputs = zip(session.inputs, inputs_str, strict=True)
        outputs = session.run(None, {info.name: dlferry.decode(data) for info, data in inputs})
        self.run_count += 1
        return [dlferry.encode(output) for output in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "output":
        parser.add_argument(name)
    arguments = parser.parse_args()

    # onnxsim 0.9 has no public API to set the executor. Its remote executor uses this override.
    onnx_simplifier._executor_override.set(executor := Executor())
    simplified, _ = onnx_simplifier.simplify(onnx.load(arguments.model))
    dlferry.Model(simplified).save(arguments.output)
    print(f"{executor.run_count} runs")


if __name__ == "__main__":
    main()
