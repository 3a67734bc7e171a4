use dlferry::{ErrorKind, Model, fold::verify, proto::NodeProto};
use dlferry_support::{
    assert_fails,
    models::{make_float_type, make_model},
};

use crate::make_node;

fn verify_nodes(nodes: &[NodeProto]) -> dlferry::Result<Vec<String>> {
    verify(&Model::new(make_model(
        nodes.to_vec(),
        &[("x", make_float_type("2"))],
        &[("y", make_float_type("2"))],
    )))
}

#[test]
fn verify_warns_about_unsorted_nodes() {
    let (first, second) = (make_node("Neg", &["x"], "h"), make_node("Neg", &["h"], "y"));
    assert_eq!(verify_nodes(&[first.clone(), second.clone()]).unwrap(), [""; 0]);
    let [warning] = &verify_nodes(&[second, first]).unwrap()[..] else {
        panic!("expected exactly one warning")
    };
    assert!(warning.contains(r#""h" is read before it is computed"#), "{warning}");
}

#[test]
fn verify_rejects_undefined_duplicate_and_cyclic_values() {
    let cases = [
        (vec![make_node("Neg", &["typo"], "y")], r#""typo""#),
        (vec![make_node("Neg", &["x"], "h")], r#""y""#),
        (vec![make_node("Neg", &["x"], "y"), make_node("Abs", &["x"], "y")], r#""y""#),
        (vec![make_node("Neg", &["y"], "h"), make_node("Neg", &["h"], "y")], "depends on itself"),
    ];
    for (nodes, fragment) in cases {
        assert_fails(verify_nodes(&nodes), ErrorKind::Malformed, &[fragment]);
    }
}
