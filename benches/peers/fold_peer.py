"""Folds a model with one peer and prints its import time: `fold_peer.py PEER IN OUT`."""

import importlib
import os
import sys
import time

MODULES = {
    "ORT": "onnxruntime",
    "onnxsim": "onnxsim",
    "onnxslim": "onnxslim",
    "onnxscript": "onnxscript.optimizer",
    "onnxscript's optimize": "onnxscript.optimizer",
    "graphsurgeon": "onnx_graphsurgeon",
}


def main(peer: str, source: str, target: str) -> None:
    start = time.perf_counter()
    tool = importlib.import_module(MODULES[peer])
    import_seconds = time.perf_counter() - start
    has_external_data = os.path.exists(f"{source}.data")
    data_file_name = f"{os.path.basename(target)}.data"
    if peer == "ORT":
        options = tool.SessionOptions()
        options.graph_optimization_level = tool.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = target
        if has_external_data:
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", data_file_name
            )
        tool.InferenceSession(source, options)
    elif peer == "onnxscript's optimize":
        import onnx_ir

        onnx_ir.save(tool.optimize(onnx_ir.load(source)), target)
    elif peer == "onnxscript":
        import onnx_ir

        model = onnx_ir.load(source)
        tool.fold_constants(
            model,
            **dict.fromkeys(["input_size_limit", "output_size_limit"] * has_external_data, 1 << 40),
        )
        tool.remove_unused_nodes(model)
        onnx_ir.save(model, target, external_data=data_file_name if has_external_data else None)
    else:
        import onnx

        if peer == "onnxsim":
            model = tool.simplify(onnx.load(source))[0]
        elif peer == "onnxslim":
            model = tool.slim(onnx.load(source))
        else:
            model = tool.export_onnx(tool.import_onnx(onnx.load(source)).fold_constants().cleanup())
        onnx.save(model, target, save_as_external_data=has_external_data, location=data_file_name)
    print(import_seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
