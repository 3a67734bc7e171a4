use std::{
    mem::offset_of,
    path::{Path, PathBuf},
    process::Command,
};

use dlferry::interop::ort::sys::{OrtApi, OrtCustomOp};
use dlferry_support::{assert_fails, get_root};

use super::*;

macro_rules! offsets {
    ($prefix:literal, $table:ty: $($entry:ident)*) => {
        [$(format!("-D{}_{}={}", $prefix, stringify!($entry), offset_of!($table, $entry))),*]
    };
}

/// Compiles `library.c` with `name` as its operator name, and returns the library's path.
fn compile_library(directory: &Path, name: &str) -> PathBuf {
    let library = directory.join(format!("lib{name}.so"));
    let status = Command::new("cc")
        .args([&format!("-DNAME={name:?}"), "-shared", "-fPIC", "-o"])
        .args([&library, &get_root().join("tests/operators/library.c")])
        .args(offsets!("API", OrtApi: KernelContext_GetOutput GetTensorMutableData
            CreateCustomOpDomain CustomOpDomain_Add AddCustomOpDomain ReleaseCustomOpDomain))
        .args(offsets!("OP", OrtCustomOp: CreateKernel KernelCompute KernelDestroy GetName
            GetExecutionProviderType GetInputTypeCount GetOutputTypeCount GetInputType GetOutputType
            GetInputCharacteristic GetOutputCharacteristic))
        .status();
    assert!(status.expect("a C compiler named `cc` must be on PATH").success());
    library
}

#[test]
fn op_library_never_runs_builtin_of_same_name() {
    let directory = tempfile::tempdir().unwrap();
    let open_session = |name: &str| {
        let mut call = make_demo_node(name, &["x"], &["t"]);
        call.domain = Some("compiled".into());
        let mut model = make_demo_model(vec![call, NodeProto::new("Neg", ["t"], ["y"])], "n", 1);
        model.opset_import.push(OperatorSetIdProto::new("compiled", 1));
        let options = make_options(&[]).op_library(compile_library(directory.path(), name));
        Session::from_bytes(&Model::new(model).to_bytes()?, &options)
    };
    assert_eq!(compute_y(&open_session("Where").unwrap(), &[1.0]), [-7.0]);
    assert_fails(open_session("Identity"), ErrorKind::Name, &["compiled.Identity", "rename"]);
}

#[test]
fn op_library_registers_its_operators() {
    let directory = tempfile::tempdir().unwrap();
    let library = compile_library(directory.path(), "Seven");
    let double = make_demo_node("Scale", &["t"], &["y"]).with(AttributeProto::float("alpha", 2.0));
    let mut seven = make_demo_node("Seven", &["x"], &["t"]);
    seven.domain = Some("compiled".into());
    let mut model = make_demo_model(vec![seven, double], "n", 1);
    model.opset_import.push(OperatorSetIdProto::new("compiled", 1));
    let model = Model::new(model).to_bytes().unwrap();
    let conflicting_options =
        make_options(&[&with_unary_ports(CustomOp::new("compiled", "Eight", |_| Ok(())))]);
    let result = Session::from_bytes(&model, &conflicting_options.op_library(&library));
    assert_fails(result, ErrorKind::Name, &["cannot share a domain"]);
    let open_session =
        |path| Session::from_bytes(&model, &make_options(&[&make_scale_op()]).op_library(path));
    assert_eq!(compute_y(&open_session(library).unwrap(), &[1.0]), [14.0]);
    let not_found = ErrorKind::Io(std::io::ErrorKind::NotFound);
    assert_fails(open_session(directory.path().join("libnone.so")), not_found, &["libnone.so"]);
    assert_fails(open_session(get_root().join("LICENSE")), ErrorKind::Runtime, &["LICENSE"]);
}
