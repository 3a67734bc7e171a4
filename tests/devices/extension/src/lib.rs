//! A test extension that imports a tensor once and passes it to many runs, as a Rust program may.
//! The Python package re-imports its inputs for each run, so it cannot cover this case.

use pyo3::prelude::*;

#[pymodule]
mod cuda_test_extension {
    use dlferry::{
        Device, Request, Session, SessionOptions, Tensor,
        interop::{self, ort, ort::AsPointer},
    };
    use pyo3::prelude::*;

    /// A session on the caller's CUDA stream, and its input `x`.
    #[pyclass]
    struct Runner {
        session: Session,
        x: Tensor,
    }

    #[pymethods]
    impl Runner {
        #[new]
        fn new(model: &[u8], stream: &str, x: Tensor) -> PyResult<Self> {
            let options =
                SessionOptions::new().provider_with("cuda", [("user_compute_stream", stream)]);
            Ok(Self { session: Session::from_bytes(model, &options)?, x })
        }

        fn run(&self) -> PyResult<Vec<f32>> {
            Ok(self.session.run([("x", &self.x)])?.tensor("y")?.as_slice::<f32>()?.to_vec())
        }
    }

    /// A session of the `ort` crate on the CUDA provider.
    #[pyclass]
    struct OrtRunner(ort::session::Session);

    #[pymethods]
    impl OrtRunner {
        #[new]
        #[allow(unsafe_code)]
        fn new(model: &[u8]) -> PyResult<Self> {
            // This loads the CUDA libraries that pip installed.
            Session::from_bytes(model, &SessionOptions::new().provider("cuda"))?;
            let mut builder = ort::session::Session::builder(interop::environment()?).unwrap();
            let (api, mut options) = (ort::api(), std::ptr::null_mut());
            // SAFETY: the options are created before they are used. `ort::ep::CUDA` would need a
            // feature that the workspace does not enable.
            unsafe {
                assert!((api.CreateCUDAProviderOptions)(&mut options).0.is_null());
                let append = api.SessionOptionsAppendExecutionProvider_CUDA_V2;
                assert!(append(builder.ptr_mut(), options).0.is_null());
                (api.ReleaseCUDAProviderOptions)(options);
            }
            Ok(Self(builder.commit_from_memory(model).unwrap()))
        }

        /// Returns the output `y` of `interop::run`, on the device.
        fn run(&mut self, x: Tensor) -> PyResult<Tensor> {
            let request = Request::new().input("x", &x).output_device(Device::cuda(0));
            Ok(interop::run(&mut self.0, request)?.tensor("y")?.clone())
        }
    }
}
