use std::{collections::BTreeSet, fs, path::Path};

use dlferry::{
    Model, Value,
    fold::{Executor, FoldOptions, Reason, fold},
};
use dlferry_support::{get_root, run_oracle};
use tempfile::tempdir;

use crate::{fold_directory, list_models, make_ort_executor};

#[test]
fn fold_preserves_results_of_regression_cases() {
    let directory = tempdir().unwrap();
    run_oracle("fold_cases", "write_cases", &[&directory.path()]);
    fold_directory(directory.path());
    run_oracle("fold_cases", "verify_cases", &[&directory.path()]);
}

#[test]
fn fold_removes_constant_nodes_of_random_graphs_bit_identically() {
    let directory = tempdir().unwrap();
    run_oracle("fold_random", "write_models", &[&directory.path(), &"200"]);
    fold_directory(directory.path());
    assert_eq!(run_oracle("fold_random", "verify_models", &[&directory.path()]), "6278");
}

#[test]
fn published_models_fold_bit_identically_to_expected_node_counts() {
    let expected_counts =
        [("minilm", 322), ("minilm_quantized", 457), ("piper", 1685), ("kokoro", 2007)];
    let actual_counts = expected_counts.map(|(name, _)| {
        let directory = tempdir().unwrap();
        run_oracle("fold_models", "link_published_model", &[&directory.path(), &name]);
        fold_directory(directory.path());
        (
            name,
            run_oracle("fold_models", "verify_published_model", &[&directory.path(), &name])
                .parse()
                .unwrap(),
        )
    });
    assert_eq!(actual_counts, expected_counts);
}

/// Checks that every ONNX operator test case folds completely and has its shapes inferred, except
/// those listed in `operator_cases.txt`. `UPDATE=1` rewrites that file.
#[test]
fn fold_resolves_operator_cases_except_known_failures() {
    let directory = tempdir().unwrap();
    run_oracle("fold_operators", "write_cases", &[&directory.path()]);
    let mut exceptions = fold_with_constant_inputs(&directory.path().join("defaults"));
    for kind in ["static", "dynamic"] {
        let directory = directory.path().join(kind);
        for path in list_models(&directory) {
            let (folded, _) =
                fold(Model::open(&path).unwrap(), &make_ort_executor(), &FoldOptions::new())
                    .unwrap();
            fs::write(path.with_extension("folded"), folded.to_bytes().unwrap()).unwrap();
        }
        // Most dynamic cases keep a symbolic dimension, so the oracle counts the folded ones.
        let listed = run_oracle("fold_operators", &format!("list_{kind}_results"), &[&directory]);
        exceptions.extend(listed.lines().map(String::from));
    }

    let path = get_root().join("tests/folding/operator_cases.txt");
    if std::env::var_os("UPDATE").is_some() {
        fs::write(&path, exceptions.iter().map(|line| format!("{line}\n")).collect::<String>())
            .unwrap();
    }
    let expected: BTreeSet<_> = fs::read_to_string(path).unwrap().lines().map(Into::into).collect();
    let new: Vec<_> = exceptions.difference(&expected).collect();
    let resolved: Vec<_> = expected.difference(&exceptions).collect();
    assert!(new.is_empty() && resolved.is_empty(), "new: {new:#?}\nresolved: {resolved:#?}");
}

/// Folds each case in `directory`, and returns one line per case that ONNX Runtime can run and that
/// still has nodes.
fn fold_with_constant_inputs(directory: &Path) -> BTreeSet<String> {
    let executor = make_ort_executor();
    let mut unfolded_cases = BTreeSet::new();
    let mut failures = Vec::new();
    let paths = list_models(directory);
    assert!(paths.len() > 1800, "expected more than 1800 cases, got {}", paths.len());
    for path in paths {
        let mut model = Model::open(&path).unwrap();
        let expected = executor.run_values(&model.to_bytes().unwrap(), &[]);
        model.proto_mut().graph.as_mut().unwrap().input.clear();
        let (folded, report) = fold(model, &executor, &FoldOptions::new()).unwrap();
        let name = path.file_stem().unwrap().display();
        let bytes = folded.to_bytes().unwrap();
        fs::write(path.with_extension("folded"), &bytes).unwrap();
        let Ok(expected) = expected else { continue };
        // ONNX Runtime runs the original, so a `Failed` node indicates an incorrectly inferred
        // shape.
        let failed = report.left().iter().filter(|node| node.reason() == Reason::Failed);
        failures.extend(failed.map(|node| format!("{name}: {node}")));
        if report.nodes_after() > 0 {
            unfolded_cases
                .insert(format!("{name}: constant, keeps {} nodes", report.nodes_after()));
        }
        if report.left().iter().any(|node| node.reason() == Reason::Random) {
            continue;
        }
        match executor.run_values(&bytes, &[]) {
            Ok(actual)
                if actual
                    .iter()
                    .map(to_comparable_bytes)
                    .eq(expected.iter().map(to_comparable_bytes)) => {}
            other => failures
                .push(format!("{name} is not bit-identical after folding: {:?}", other.err())),
        }
    }
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
    run_oracle("fold_operators", "check_folded_models", &[&directory]);
    unfolded_cases
}

fn to_comparable_bytes(value: &Value) -> Vec<Vec<u8>> {
    let contents = match value {
        Value::Tensor(_) | Value::Strings(_) => vec![encode_payload(value)],
        Value::Sequence(items) => items.iter().flat_map(to_comparable_bytes).collect(),
        _ => Vec::new(),
    };
    [vec![value.to_string().into_bytes()], contents].concat()
}

fn encode_payload(value: &Value) -> Vec<u8> {
    let proto = dlferry::proto::TensorProto::from_value("", value, Default::default()).unwrap();
    proto.raw_data.map_or_else(|| proto.string_data.join(&0), |raw| raw.to_vec())
}
