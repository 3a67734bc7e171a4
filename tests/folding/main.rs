//! Tests of the constant folder, with onnx and onnxruntime as references.

mod corpus;
mod executors;
mod files;
mod inference;
mod limits;
mod verify;

use std::{
    fs,
    path::{Path, PathBuf},
};

use dlferry::{
    Model, OrtExecutor, Result, Tensor,
    fold::{Executor, FoldOptions, Report, fold, fold_to_file},
    proto::{ModelProto, NodeProto},
};
use serde_json::json;

fn make_ort_executor() -> OrtExecutor {
    dlferry_support::load_runtime();
    OrtExecutor::new().unwrap()
}

fn make_node(op: &str, inputs: &[&str], output: &str) -> NodeProto {
    NodeProto::new(op, inputs.iter().copied(), [output])
}

/// Builds a float32 tensor of `shape` with the values 0, 1, 2, ...
fn make_range_tensor(shape: &[i64]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product()).map(|i: i64| i as f32).collect(), shape).unwrap()
}

/// An executor that calls a closure.
struct ClosureExecutor<F>(F);

impl<F: Fn(&[u8], &[(&str, Tensor)]) -> Result<Vec<Tensor>>> Executor for ClosureExecutor<F> {
    fn run(&self, model: &[u8], inputs: &[(&str, Tensor)]) -> Result<Vec<Tensor>> {
        self.0(model, inputs)
    }
}

fn make_closure_executor(
    run: impl Fn(&[u8], &[(&str, Tensor)]) -> Result<Vec<Tensor>>,
) -> impl Executor {
    ClosureExecutor(run)
}

fn fold_with_executor(model: ModelProto, executor: &dyn Executor) -> Result<(Model, Report)> {
    fold(Model::new(model), executor, &FoldOptions::new())
}

fn list_models(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|e| e == "onnx")).collect();
    paths.sort();
    paths
}

/// Folds each `NAME.onnx` in `directory` to `NAME.folded`, and writes the skip reasons to
/// `NAME.json`. Asserts that folding the result again produces identical bytes.
fn fold_directory(directory: &Path) {
    let (executor, options) = (make_ort_executor(), FoldOptions::new());
    for path in list_models(directory) {
        let (folded, refolded) = (path.with_extension("folded"), path.with_extension("again"));
        let report =
            fold_to_file(Model::open(&path).unwrap(), &folded, &executor, &options).unwrap();
        let reasons: Vec<_> = report.left().iter().map(|node| node.reason().to_string()).collect();
        let lines: Vec<_> = report.left().iter().map(ToString::to_string).collect();
        fs::write(
            path.with_extension("json"),
            json!({"reasons": reasons, "left": lines}).to_string(),
        )
        .unwrap();
        fold_to_file(Model::open(&folded).unwrap(), &refolded, &executor, &options).unwrap();
        assert!(
            fs::read(&folded).unwrap() == fs::read(&refolded).unwrap(),
            "{refolded:?} differs from {folded:?}"
        );
    }
}
