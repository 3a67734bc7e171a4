//! The native part of the `dlferry` Python package.
//!
//! A class named `PyX` wraps the Rust type `X`. Python names with a leading underscore are private:
//! the modules in `python/dlferry` build the public API on them. `?` raises a `dlferry::Error` as
//! one of the exceptions in `_errors.py`.
//!
//! A run, a fold, or any other call that may call back into Python holds a `CallGuard`. Interpreter
//! shutdown waits for those calls to finish.

mod arguments;
mod errors;
mod fold;
mod interrupt;
mod io;
mod model;
mod ops;
mod python_modules;
mod session;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use dlferry_bridge::internal::python;
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        fold::{
            compare::compare,
            comparison::{PyChange, PyComparison, PyDifference, PyDifferingNode},
            function::fold,
            report::{PyFusedNode, PyLeftNode, PyReport},
        },
        io::{
            decode::decode,
            files::{encode, load_tensor, save_tensor},
            weight_reader::PyWeightReader,
            weights::{PyWeights, save_weight_stream},
        },
        model::{
            edits::{as_weight, compute_weight},
            infer::{PyInference, PyLoss},
            native::{PyModel, PyStoredTensor},
            value_info::PyValueInfo,
        },
        ops::{custom_op::PyCustomOp, run_op::run_op},
        session::{
            cancel_token::PyCancelToken,
            class::PySession,
            metadata::PyModelMetadata,
            node_arg::NodeArg,
            runtime::{available_providers, describe_runtime, register_provider, run_command},
        },
        tensor::{
            dtype::get_numpy_dtype,
            from_python::{as_retained_tensor, from_dlpack},
            numeric::PyTensor,
            pickling::{from_bytes, rebuild_tensor, rebuild_writable_tensor, to_bytes},
            raw::{from_address, list_onnx_dtypes, overwrite_tensor},
            strings::{PyStringTensor, rebuild_strings},
        },
    };

    #[pymodule_init]
    fn init_module(module: &Bound<'_, PyModule>) -> PyResult<()> {
        let py = module.py();
        module.add("__version__", env!("CARGO_PKG_VERSION"))?;
        // This thread holds the GIL, so no fork can be in progress while the hooks are installed.
        dlferry_bridge::internal::install_fork_handlers();
        // The program may import onnxruntime next, which starts its own telemetry.
        crate::session::runtime::disable_telemetry(py)?;
        python::set_exception_module(crate::python_modules::ERRORS.get(py)?.clone());
        // On the first use of a class, PyO3 takes a lock that a forked child could inherit.
        py.get_type::<python::TensorBuffer>();
        python::register_exit_hook(py, || dlferry_ort::internal::cancel_calls_at_exit())?;
        dlpark::python::install_exchange_api::<PyTensor>(py)
    }
}
