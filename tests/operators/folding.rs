use dlferry::fold::{FoldOptions, fold};

use super::*;

#[test]
fn fold_evaluates_only_pure_custom_op_of_matching_version() {
    let triple = make_demo_node("Scale", &["w"], &["t"]).with(AttributeProto::float("alpha", 3.0));
    let model = make_demo_model(vec![triple, NodeProto::new("Add", ["x", "t"], ["y"])], "2", 2);
    let model = models::with_weight(model, "w", &make_vector(&[1f32, -2.0]));
    let older = with_unary_ports(CustomOp::new("demo", "Scale", |_| {
        panic!("version 1 must not run for an opset 2 model")
    }))
    .versions(..2);
    let fold_with_op = |op: CustomOp| {
        let executor = OrtExecutor::with_options(make_options(&[
            &older.clone().pure(true),
            &op.versions(2..),
        ]));
        fold(Model::new(model.clone()), &executor.unwrap(), &FoldOptions::new().check(1)).unwrap()
    };
    assert_eq!(fold_with_op(make_scale_op()).1.nodes_after(), 2);
    for op in [make_scale_op(), make_scale_op().infer(|inputs, _| Ok(inputs.to_vec()))] {
        let (model, report) = fold_with_op(op.pure(true));
        assert_eq!(report.nodes_after(), 1, "{:?}", report.left());
        assert_eq!(
            compute_y(&open_session(model.proto().clone(), &[]).unwrap(), &[0.5, 0.5]),
            [3.5, -5.5]
        );
    }
}
