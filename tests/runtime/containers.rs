use dlferry::{proto::*, *};
use dlferry_support::{assert_fails, models::*};

use crate::{get_floats, make_vector};

fn make_single_node_session(node: NodeProto, input: ValueType, output: ValueType) -> Session {
    let mut model = make_model(vec![node], &[("x", input)], &[("y", output)]);
    model.opset_import.push(OperatorSetIdProto::new("ai.onnx.ml", 3));
    make_session(model)
}

fn run_first_output(session: &Session, input: impl Into<Value>) -> Value {
    session.run([("x", input.into())]).unwrap().into_values().remove(0)
}

fn make_identity_session(declared_type: ValueType) -> Session {
    make_single_node_session(
        NodeProto::new("Identity", ["x"], ["y"]),
        declared_type.clone(),
        declared_type,
    )
}

fn make_ml_node(op: &str, attribute: AttributeProto) -> NodeProto {
    let mut node = NodeProto::new(op, ["x"], ["y"]).with(attribute);
    node.domain = Some("ai.onnx.ml".into());
    node
}

#[test]
fn run_preserves_string_bytes() {
    let session = make_identity_session(ValueType::Strings(None));
    for strings in [
        StringTensor::new([&b""[..], b"a\0b", "数据".as_bytes(), &[0xFF]], &[2, 2]),
        StringTensor::new([""; 0], &[0]),
    ] {
        let strings = strings.unwrap();
        assert!(
            matches!(run_first_output(&session, strings.clone()), Value::Strings(output) if output == strings)
        );
    }
}

#[test]
fn run_round_trips_sequences() {
    let declared_type = ValueType::Sequence(make_float_type("n").into());
    let pass_through_session = make_session(make_model(
        vec![],
        &[("x", declared_type.clone())],
        &[("x", declared_type.clone())],
    ));
    for session in [make_identity_session(declared_type), pass_through_session] {
        for items in [vec![], vec![vec![1.0], vec![2.0, 3.0]]] {
            let input =
                Value::Sequence(items.iter().map(|item| make_vector(item).into()).collect());
            let Value::Sequence(output) = run_first_output(&session, input) else {
                panic!("expected a sequence")
            };
            assert_eq!(
                output
                    .iter()
                    .map(|item| item.as_tensor().unwrap().as_slice::<f32>().unwrap())
                    .collect::<Vec<_>>(),
                items
            );
        }
        let mismatched = Value::Sequence(vec![Tensor::zeros(DType::INT8, &[1]).unwrap().into()]);
        assert_fails(session.run([("x", mismatched)]), ErrorKind::DType, &["item 0", "int8"]);
    }
}

#[test]
fn optional_input_may_be_present_none_or_omitted() {
    let session = make_identity_session(ValueType::Optional(make_float_type("n").into()));
    assert_eq!(get_floats(&session.run([("x", make_vector(&[4.0]))]).unwrap(), "y"), [4.0]);
    assert!(matches!(run_first_output(&session, Value::None), Value::None));
    assert!(matches!(session.run_with(Request::new()).unwrap().get("y").unwrap(), Value::None));
}

#[test]
fn run_accepts_map_input() {
    let make_scalar = |value: f32| Value::from(Tensor::from_vec(vec![value], &[]).unwrap());
    let make_key = |text: &str| MapKey::String(text.into());
    let vectorizer = make_ml_node(
        "DictVectorizer",
        AttributeProto::strings("string_vocabulary", ["a", "b", "c"]),
    );
    let session = make_single_node_session(
        vectorizer,
        ValueType::Map(None, make_float_type("").into()),
        make_float_type("1 3"),
    );
    let outputs = session
        .run([(
            "x",
            Value::Map(vec![(make_key("c"), make_scalar(3.0)), (make_key("a"), make_scalar(1.0))]),
        )])
        .unwrap();
    assert_eq!(get_floats(&outputs, "y"), [1.0, 0.0, 3.0]);
    assert_fails(
        session.run([("x", Value::Map(vec![(MapKey::Int(4), make_scalar(1.0))]))]),
        ErrorKind::DType,
        &["string keys", "4"],
    );
}

#[test]
fn run_returns_map_output() {
    let maps =
        ValueType::Sequence(ValueType::Map(Some(DType::INT64), make_float_type("").into()).into());
    let session = make_single_node_session(
        make_ml_node("ZipMap", AttributeProto::ints("classlabels_int64s", [7, 9])),
        make_float_type("2"),
        maps,
    );
    let Value::Sequence(rows) = run_first_output(&session, make_vector(&[0.25, 0.75])) else {
        panic!("expected a sequence")
    };
    let [Value::Map(entries)] = &rows[..] else { panic!("expected one map") };
    let read_entry = |(key, value): &(MapKey, Value)| {
        (key.clone(), value.as_tensor().unwrap().as_slice::<f32>().unwrap()[0])
    };
    assert_eq!(
        entries.iter().map(read_entry).collect::<Vec<_>>(),
        [(MapKey::Int(7), 0.25), (MapKey::Int(9), 0.75)]
    );
}
