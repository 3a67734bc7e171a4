use std::{fs, path::Path};

use dlferry::{
    fold::{Executor, FoldOptions, MaxGrowth, fold_to_file},
    *,
};
use dlferry_support::{assert_fails, models::with_weight, run_oracle};
use tempfile::tempdir;

use crate::{
    executors::make_add_model, make_closure_executor, make_node, make_ort_executor,
    make_range_tensor,
};

fn list_file_names(directory: &Path) -> Vec<String> {
    let names = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn fold_to_file_overwrites_input_with_external_data() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    run_oracle("fold_models", "write_large_model", &[&path, &"6", &"256"]);
    let options = FoldOptions::new().max_growth(MaxGrowth::Unlimited).check(1);
    let report =
        fold_to_file(Model::open(&path).unwrap(), &path, &make_ort_executor(), &options).unwrap();
    assert_eq!(list_file_names(directory.path()), ["m.onnx", "m.onnx.data"]);
    let sizes = [&*path, report.data_file().unwrap()].map(|file| fs::metadata(file).unwrap().len());
    assert_eq!(report.bytes_after(), sizes[0] + sizes[1]);
    run_oracle("fold_models", "verify_large_model", &[&path, &"6", &"256"]);
}

#[test]
fn fold_to_file_is_deterministic() {
    let directory = tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    run_oracle("fold_models", "write_large_model", &[&path, &"6", &"512"]);
    // The budget stops a Cast, so results and untouched weights share the data file.
    let options = FoldOptions::new().max_growth(MaxGrowth::Bytes(600 << 10)).check(1);
    let [first, second] = [(); 2].map(|()| {
        let output = tempdir().unwrap();
        let report = fold_to_file(
            Model::open(&path).unwrap(),
            output.path().join("m.onnx"),
            &make_ort_executor(),
            &options,
        )
        .unwrap();
        assert_eq!(report.nodes_after(), 7);
        assert!(report.bytes_after() <= report.bytes_before() + (600 << 10));
        ["m.onnx", "m.onnx.data"].map(|name| fs::read(output.path().join(name)).unwrap())
    });
    assert!(first == second);
}

#[test]
fn fold_to_file_deduplicates_equal_results() {
    let directory = tempdir().unwrap();
    let (path, output) = (directory.path().join("m.onnx"), directory.path().join("out.onnx"));
    let mut model =
        make_add_model(make_node("Add", &["w", "w"], "a"), &make_range_tensor(&[256, 256]));
    let added_nodes = [make_node("Sum", &["w", "w"], "b"), make_node("Sum", &["x", "a", "b"], "c")];
    model.graph.as_mut().unwrap().node.splice(1..1, added_nodes);
    Model::new(model).save(&path, SaveOptions::new().external_data(ExternalData::Always)).unwrap();
    for external in [ExternalData::Auto, ExternalData::Never] {
        let options = FoldOptions::new().save(SaveOptions::new().external_data(external));
        let report =
            fold_to_file(Model::open(&path).unwrap(), &output, &make_ort_executor(), &options)
                .unwrap();
        assert_eq!(report.data_file().is_some(), external == ExternalData::Auto);
        assert!(report.bytes_after() < 260 << 10, "{report}");
        let stored = Model::open(&output)
            .unwrap()
            .tensor("a")
            .unwrap()
            .to_tensor(CopyPolicy::Never)
            .unwrap();
        assert!(
            stored
                .as_slice::<f32>()
                .unwrap()
                .iter()
                .copied()
                .eq((0..1 << 16).map(|i| 2.0 * i as f32))
        );
    }
    assert_eq!(
        list_file_names(directory.path()),
        ["m.onnx", "m.onnx.data", "out.onnx", "out.onnx.data"]
    );
}

#[test]
fn fold_to_file_writes_nothing_if_check_fails() {
    let directory = tempdir().unwrap();
    let (path, runtime) = (directory.path().join("m.onnx"), make_ort_executor());
    let model =
        Model::new(make_add_model(make_node("Neg", &["w"], "c"), &make_range_tensor(&[64, 64])));
    model.save(&path, SaveOptions::new().external_data(ExternalData::Always)).unwrap();
    let original_bytes = fs::read(&path).unwrap();
    // This executor skips the negation in a folding batch, but runs a complete model correctly.
    let faulty_executor = make_closure_executor(|model, inputs| match inputs {
        [(_, input)] => Ok(vec![input.clone()]),
        _ => runtime.run(model, inputs),
    });
    let result = fold_to_file(
        Model::open(&path).unwrap(),
        &path,
        &faulty_executor,
        &FoldOptions::new().check(2),
    );
    assert_fails(result, ErrorKind::Runtime, &["m.onnx", "output \"y\" differs", "value 1 is"]);
    assert_eq!(fs::read(&path).unwrap(), original_bytes);
    assert_eq!(list_file_names(directory.path()), ["m.onnx", "m.onnx.data"]);
}

#[test]
fn max_growth_includes_alignment_padding() {
    let directory = tempdir().unwrap();
    let (path, output) = (directory.path().join("m.onnx"), directory.path().join("out.onnx"));
    let names: Vec<String> = (0..200).map(|index| format!("w{index}")).collect();
    let concat = make_node(
        "Concat",
        &names.iter().map(|name| &**name).chain(["x"]).collect::<Vec<_>>(),
        "c",
    );
    let add_weight = |model, (index, name): (usize, &String)| {
        with_weight(model, name, &make_range_tensor(&[256 + index as i64]))
    };
    let model = Model::new(
        names.iter().enumerate().fold(make_add_model(concat, &make_range_tensor(&[])), add_weight),
    );
    for external in [ExternalData::Never, ExternalData::Always] {
        model.save(&path, SaveOptions::new().align(false).external_data(external)).unwrap();
        let exceeds_growth = |max_growth| {
            let options = FoldOptions::new().max_growth(max_growth);
            let report =
                fold_to_file(Model::open(&path).unwrap(), &output, &make_ort_executor(), &options)
                    .unwrap();
            report.bytes_after() > report.bytes_before() + 8000
        };
        assert!(
            exceeds_growth(MaxGrowth::Auto) && !exceeds_growth(MaxGrowth::Bytes(8000)),
            "{external:?}"
        );
    }
}
