use dlferry::{
    fold::{InferOptions, infer},
    proto::*,
    *,
};
use dlferry_support::{
    assert_fails,
    models::{make_float_type, make_model, with_weight},
};

use crate::{make_node, make_range_tensor};

fn make_custom_node_model() -> Model {
    let mut custom = make_node("Pool", &["x"], "pooled").with(AttributeProto::int("by", 4));
    custom.domain = Some("my".into());
    let nodes = vec![custom, make_node("MatMul", &["pooled", "w"], "y")];
    let proto =
        make_model(nodes, &[("x", make_float_type("n 2"))], &[("y", make_float_type("..."))]);
    Model::new(with_weight(proto, "w", &make_range_tensor(&[2, 3])))
}

fn make_pool_rule_options(rows: &'static str) -> InferOptions {
    InferOptions::new().rule("my", "Pool", move |node, inputs| {
        assert_eq!((node.attribute[0].i, inputs[0].shape().unwrap().len()), (Some(4), 2));
        Ok(vec![ValueType::Tensor(
            DType::FLOAT32,
            Some(vec![Dim::Named(rows.into()), Dim::Fixed(2)]),
        )])
    })
}

#[test]
fn infer_reports_shape_loss_at_operator_without_rule() {
    let inference = infer(&make_custom_node_model(), &InferOptions::new()).unwrap();
    let [loss] = inference.losses() else { panic!("{:?}", inference.losses()) };
    assert_eq!((loss.op_type(), loss.name(), loss.output()), ("my.Pool", "pooled", "pooled"));
    assert_eq!(inference.get("y"), Some(&make_float_type("...")));
    let names: Vec<_> = inference.values().iter().map(ValueInfo::name).collect();
    assert_eq!(names, ["x", "w", "pooled", "y"]);
}

#[test]
fn infer_propagates_shapes_through_custom_rule() {
    let mut model = make_custom_node_model();
    let inference = infer(&model, &make_pool_rule_options("(n + 7) // 4 - 1")).unwrap();
    assert_eq!(inference.get("y").unwrap().to_string(), "float32[(n + 3) // 4, 3]");
    assert!(inference.losses().is_empty());
    let fixed = infer(&model, &make_pool_rule_options("n // 4").dim("n", 9)).unwrap();
    fixed.annotate(&mut model).unwrap();
    assert_eq!(model.inputs()[0].value_type(), &make_float_type("9 2"));
    assert_eq!(model.outputs()[0].value_type(), &make_float_type("2 3"));
    assert_eq!(
        model.proto().graph.as_ref().unwrap().value_info[0].value_type(),
        make_float_type("2 2")
    );
}

#[test]
fn annotate_rejects_model_with_different_nodes() {
    let mut model = make_custom_node_model();
    let inference = infer(&model, &make_pool_rule_options("n")).unwrap();
    let last = model.proto_mut().graph.as_mut().unwrap().node.last_mut().unwrap();
    assert_eq!(inference.get(&last.output[0]), Some(&make_float_type("n 3")));
    last.op_type = Some("Max".into());
    assert_fails(inference.annotate(&mut model), ErrorKind::InvalidArgument, &["other nodes"]);
}

#[test]
fn infer_rejects_invalid_dimension_from_custom_rule() {
    for size in ["k + 1", "n / 2", "-3"] {
        assert_fails(
            infer(&make_custom_node_model(), &make_pool_rule_options(size)),
            ErrorKind::Shape,
            &["my.Pool", size],
        );
    }
}

#[test]
fn annotate_rejects_model_with_different_shape_inputs() {
    let inference = infer(&make_custom_node_model(), &make_pool_rule_options("n")).unwrap();
    let edits: [fn(&mut GraphProto); 3] = [
        |graph| graph.node[0].attribute[0].i = Some(5),
        |graph| graph.input[0] = ValueInfoProto::new("x", &make_float_type("k 2")).unwrap(),
        |graph| graph.initializer[0].dims = vec![3, 2],
    ];
    for edit in edits {
        let mut model = make_custom_node_model();
        edit(model.proto_mut().graph.as_mut().unwrap());
        assert_fails(inference.annotate(&mut model), ErrorKind::InvalidArgument, &["inferred"]);
    }

    let mut older = make_custom_node_model();
    older.proto_mut().ir_version = Some(3);
    assert_fails(inference.annotate(&mut older), ErrorKind::InvalidArgument, &["inferred"]);

    let mut reloaded =
        Model::from_bytes(make_custom_node_model().to_bytes().unwrap(), ReadOptions::new())
            .unwrap();
    assert!(inference.annotate(&mut reloaded).unwrap().is_empty());
}

#[test]
fn annotate_rejects_model_with_different_attribute() {
    let attribute_builders: [fn(i64) -> AttributeProto; 5] = [
        |size| AttributeProto::floats("extra", [1.0, size as f32]),
        |size| AttributeProto::strings("extra", [size.to_string()]),
        |size| {
            let mut attribute = AttributeProto::int("extra", 0);
            attribute.tp =
                ValueInfoProto::new("", &make_float_type(&size.to_string())).unwrap().r#type;
            attribute
        },
        |size| {
            let body = make_model(
                vec![],
                &[("z", make_float_type(&size.to_string()))],
                &[("z", make_float_type("..."))],
            );
            AttributeProto::graph("extra", *body.graph.unwrap())
        },
        |size| {
            let body = make_model(vec![], &[], &[("z", make_float_type("..."))]);
            let body = with_weight(body, "z", &make_range_tensor(&[size]));
            AttributeProto::graph("extra", *body.graph.unwrap())
        },
    ];
    for make_attribute in attribute_builders {
        let make_model_with_size = |size| {
            let mut model = make_custom_node_model();
            model.proto_mut().graph.as_mut().unwrap().node[0].attribute.push(make_attribute(size));
            model
        };
        let inference = infer(&make_model_with_size(2), &make_pool_rule_options("n")).unwrap();
        inference.annotate(&mut make_model_with_size(2)).unwrap();
        let result = inference.annotate(&mut make_model_with_size(3));
        assert_fails(result, ErrorKind::InvalidArgument, &["inferred"]);
    }
}
