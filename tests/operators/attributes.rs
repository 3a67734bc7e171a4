use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use dlferry_support::assert_fails;

use super::*;

fn check_attributes(attributes: &Attributes<'_>) -> Result<()> {
    assert_eq!(attributes.get::<f32>("float")?, 0.5);
    assert_eq!(attributes.get::<i64>("int")?, i64::MIN);
    assert_eq!(attributes.get::<String>("string")?, "größe");
    assert_eq!(attributes.get::<String>("blank")?, "");
    assert_eq!(attributes.get::<Vec<u8>>("bytes")?, b"\xFF\0!");
    assert_eq!(attributes.get::<Vec<f32>>("floats")?, [1.0, -2.0]);
    assert_eq!(attributes.get::<Vec<i64>>("ints")?, [3, 4, 5]);
    assert_eq!(attributes.get::<Vec<String>>("strings")?, ["a", "", "bc"]);
    assert_eq!(attributes.get::<Vec<i64>>("no_ints")?, [0; 0]);
    assert_eq!(attributes.get::<Vec<String>>("no_strings")?, [""; 0]);
    assert_eq!(attributes.get::<Tensor>("tensor")?.as_slice::<i16>()?, [6, -7]);
    assert_eq!(attributes.get::<StringTensor>("words")?, StringTensor::new(["w"], &[1])?);
    assert_eq!(attributes.get_or("absent", 9i64)?, 9);
    assert_fails(attributes.get::<f32>("absent"), ErrorKind::Name, &["\"absent\" is missing"]);
    assert_fails(
        attributes.get_or("int", 1f32),
        ErrorKind::DType,
        &["\"int\"", "a float", "an integer"],
    );
    assert_fails(attributes.get::<Vec<f32>>("ints"), ErrorKind::DType, &["a list of integers"]);
    assert_fails(attributes.get::<i64>("no_strings"), ErrorKind::DType, &["a list"]);
    assert_fails(attributes.get::<String>("bytes"), ErrorKind::DType, &["UTF-8"]);
    Ok(())
}

#[test]
fn attributes_of_every_type_reach_kernel_and_inference() {
    let inference_count = Arc::new(AtomicUsize::new(0));
    let count = inference_count.clone();
    let op = CustomOp::with_state(
        "demo",
        "Test",
        |attributes| check_attributes(attributes).and_then(|()| attributes.get::<Tensor>("tensor")),
        |tensor, context| context.set_output(0, &tensor.clone().into()),
    );
    let op = op.output(DType::INT16).infer(move |_, attributes| {
        count.fetch_add(1, SeqCst);
        check_attributes(attributes).map(|()| Vec::new())
    });
    let call = (make_standalone_op(&op).attribute("float", 0.5).attribute("int", i64::MIN))
        .attribute("string", "größe")
        .attribute("blank", "")
        .attribute("bytes", b"\xFF\0!".to_vec())
        .attribute("floats", [1.0, -2.0])
        .attribute("ints", [3, 4, 5])
        .attribute("strings", ["a", "", "bc"])
        .attribute("no_ints", [0; 0])
        .attribute("no_strings", [""; 0])
        .attribute("tensor", make_vector(&[6i16, -7]))
        .attribute("words", StringTensor::new(["w"], &[1]).unwrap());
    assert_eq!(get_elements::<i16>(&run_op(&call, Vec::<Value>::new()).unwrap()[0]), [6, -7]);
    assert!(inference_count.load(SeqCst) > 0);
}

#[test]
fn mistyped_attribute_fails_load_with_dtype_error() {
    let nodes =
        vec![make_demo_node("Scale", &["x"], &["y"]).with(AttributeProto::string("alpha", "2"))];
    let result = open_session(make_demo_model(nodes, "n", 1), &[&make_scale_op()]);
    assert_fails(result, ErrorKind::DType, &["demo.Scale", "\"alpha\"", "a string"]);
}
