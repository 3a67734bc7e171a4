//! Checks that the files in docs/example match the model built here. `UPDATE=1` rewrites them.

use std::fs;

use dlferry::{Model, Tensor, encode_tensor};
use dlferry_support::{get_root, models, run_oracle};

#[test]
fn example_files_match_reference_model() {
    let encode_row = |values: &[f32], name| {
        encode_tensor(&Tensor::from_slice(values, &[1, values.len() as i64]).unwrap(), name)
    };
    let files = [
        ("model.onnx", Model::new(models::make_example_model()).to_bytes()),
        ("input_0.pb", encode_row(&[1.0, 2.0, 3.0], "x")),
        ("output_0.pb", encode_row(&[14.5, 0.0], "y")),
    ];
    let directory = get_root().join("docs/example");
    for (name, bytes) in files {
        let (path, bytes) = (directory.join(name), bytes.unwrap());
        if std::env::var_os("UPDATE").is_some() {
            fs::write(&path, &bytes).unwrap();
        }
        assert_eq!(fs::read(&path).unwrap(), bytes, "{name} is stale");
    }
    run_oracle("models", "check_example", &[&directory]);
}
