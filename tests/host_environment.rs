//! A host program that uses the `ort` crate directly. It needs its own process, because a process
//! has one ONNX Runtime environment.

use dlferry::{interop::ort, *};
use dlferry_support::{assert_fails, count_page_faults, models, run_oracle};

#[test]
fn use_environment_adopts_host_environment() {
    let library = std::env::var("ORT_DYLIB_PATH")
        .unwrap_or_else(|_| run_oracle("models", "print_runtime_directory", &[]));
    let entries = std::path::Path::new(&library)
        .join("capi")
        .read_dir()
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path());
    let is_runtime = |path: &std::path::PathBuf| {
        path.file_name().unwrap().to_string_lossy().starts_with("libonnxruntime.")
    };
    let library = entries.filter(is_runtime).max().unwrap_or(library.into());
    let environment = ort::init_from(&library).unwrap().build().unwrap();

    assert_fails(Runtime::load(&library), ErrorKind::Runtime, &["interop::use_environment"]);
    assert_fails(Runtime::get(), ErrorKind::Runtime, &["interop::use_environment"]);
    let runtime = interop::use_environment(&environment).unwrap();
    assert_eq!((runtime.origin(), runtime.path()), (Origin::Host, &*library));
    if let Ok(expected) = std::env::var("DLFERRY_EXPECTED_RUNTIME") {
        assert_eq!(runtime.version(), expected);
    }
    drop(environment);
    let outputs = models::make_session(models::make_negate_model())
        .run([("x", Tensor::from_vec(vec![2.0f32], &[]).unwrap())])
        .unwrap();
    assert_eq!(outputs.tensor("y").unwrap().as_slice::<f32>().unwrap(), [-2.0]);

    // The host registered no allocator, so runs reuse memory from dlferry's pool.
    let session = models::make_session(models::make_negate_model());
    let x = Tensor::from_vec(vec![1.0f32; 16 << 20], &[16 << 20]).unwrap();
    session.run([("x", &x)]).unwrap();
    let before = count_page_faults();
    session.run([("x", &x)]).unwrap();
    assert!(count_page_faults() - before < 32);
}
