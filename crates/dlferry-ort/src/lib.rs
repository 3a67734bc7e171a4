//! ONNX Runtime on DLPack tensors. Inputs are borrowed and outputs are owned, without a copy.
//!
//! ```
//! use dlferry::{Session, SessionOptions, Tensor};
//!
//! # let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/example/model.onnx");
//! let session = Session::open(model, &SessionOptions::new())?;
//! let x = Tensor::from_vec(vec![1.0f32, 2.0, 3.0], &[1, 3])?;
//! let outputs = session.run([("x", &x)])?;
//! drop((session, x));
//! assert_eq!(outputs.tensor("y")?.as_slice::<f32>()?, [14.5, 0.0]);
//! # Ok::<(), dlferry::Error>(())
//! ```
//!
//! ONNX Runtime's shared library is located and loaded on first use: see [`Runtime`].
//!
//! # Telemetry
//!
//! Official builds of ONNX Runtime send usage telemetry. dlferry disables it by setting
//! `ORT_DISABLE_TELEMETRY=1` before `main`. To enable telemetry, set that variable to `0`.

mod api;
#[cfg(feature = "fold")]
mod benchmark;
mod cancellation;
mod custom_op;
mod device;
#[cfg(feature = "fold")]
mod executor;
pub mod interop;
mod run;
mod run_op;
mod runtime;
mod session;
mod value;

pub use cancellation::CancelToken;
pub use custom_op::{Attributes, CustomOp, KernelContext, Port};
#[cfg(feature = "fold")]
pub use executor::OrtExecutor;
pub use run::{
    outputs::Outputs,
    request::{Input, Request},
};
pub use run_op::{Op, run_op};
pub use runtime::{Origin, Runtime};
pub use session::{
    Session,
    logging::LogLevel,
    metadata::ModelMetadata,
    options::{OptimizationLevel, SessionOptions},
};
pub use value::attribute::Attribute;

/// Unstable API for the Python package, the command and the C library.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "fold")]
    pub use crate::{
        benchmark::{Benchmark, BenchmarkOptions},
        executor::load_and_leak,
    };
    pub use crate::{
        cancellation::{CancellationFlag, cancel_calls_at_exit, convert_timeout},
        device::transfer::{copy_imported_to_host, overwrite_elements},
        run::flatten::flatten_outputs,
        run::request::{include_buffered_outputs, mark_buffers_as_ordered, return_zip_map_scores},
        runtime::{
            PythonPackagePaths, get_build_info, set_python_package_paths,
            sharing::{check_program_runtime, prefer_loaded_runtime},
            telemetry::is_telemetry_enabled,
        },
        session::{copy_output, get_profiling_start_time, get_zip_map, zip_map::ZipMap},
        value::bools::normalize_bool_tensor,
    };
}
