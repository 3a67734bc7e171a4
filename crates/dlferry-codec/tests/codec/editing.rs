use std::sync::atomic::{AtomicUsize, Ordering};

use dlferry_bridge::{CopyPolicy::IfNeeded, *};
use dlferry_codec::{proto::*, *};

use crate::{assert_fails, list_file_names, make_external_options};

const LEN: usize = 4096;

fn make_tensor(value: u8) -> Tensor {
    Tensor::from_vec(vec![value; LEN], &[LEN as i64]).unwrap()
}

fn make_initializer(name: &str, value: u8) -> TensorProto {
    TensorProto::from_tensor(name, &make_tensor(value), IfNeeded).unwrap()
}

/// Builds `y = Add(a, b)` with `initializers`, and declares the type of `a` in `value_info`.
fn make_add_model(initializers: &[(&str, u8)]) -> Model {
    let declare =
        |name| ValueInfoProto::new(name, &ValueType::fixed(DType::UINT8, &[LEN as i64])).unwrap();
    let node = NodeProto::new("Add", vec!["a", "b"], vec!["y"]);
    let mut graph = GraphProto::new("add", [node], [], [declare("y")]);
    graph.value_info.push(declare("a"));
    graph.initializer =
        initializers.iter().map(|&(name, value)| make_initializer(name, value)).collect();
    Model::new(ModelProto::new(graph, 21))
}

/// Returns the name and the repeated element of each tensor of `model`.
fn read_tensors(model: &Model) -> Vec<String> {
    let read = |stored: &StoredTensor<'_>| {
        let tensor = stored.to_tensor(IfNeeded).unwrap();
        let bytes = tensor.as_bytes().unwrap();
        assert!(bytes == [bytes[0]; LEN]);
        format!("{}={}", stored.name(), bytes[0])
    };
    model.tensors().iter().map(read).collect()
}

#[test]
fn editor_apply_sets_adds_and_removes_weights() {
    let model = make_add_model(&[("a", 1), ("unused", 2)]);
    let mut editor = ModelEditor::new();
    editor.set_weight("a", make_tensor(3)).set_weight("b", make_tensor(4)).remove_weight("unused");
    assert_eq!(read_tensors(&editor.apply(&model).unwrap()), ["a=3", "b=4"]);
    assert_eq!(read_tensors(&model), ["a=1", "unused=2"]);
}

#[test]
fn editor_keeps_the_last_edit_of_a_name() {
    let mut editor = ModelEditor::new();
    editor.remove_weight("a").set_weight("a", make_tensor(3));
    editor.set_weight("b", make_tensor(4)).remove_weight("b");
    editor.set_metadata("kept", "1").set_metadata("kept", "2");
    editor.set_metadata("removed", "1").remove_metadata("removed");
    let edited = editor.apply(&make_add_model(&[("a", 1), ("b", 2)])).unwrap();
    assert_eq!(read_tensors(&edited), ["a=3"]);
    assert_eq!(Vec::from_iter(edited.metadata()), [("kept".into(), "2".into())]);
}

#[test]
fn editor_apply_rejects_unused_new_weight() {
    let model = make_add_model(&[("a", 1), ("b", 2)]);
    let result = ModelEditor::new().set_weight("aa", make_tensor(3)).apply(&model);
    assert_fails(result, ErrorKind::Name, &["\"aa\"", "\"a\""]);
}

#[test]
fn editor_save_computes_each_weight_once() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let call_count = AtomicUsize::new(0);
    let mut editor = ModelEditor::new();
    editor.set_weight_with("a", || {
        call_count.fetch_add(1, Ordering::Relaxed);
        Ok(make_tensor(3).into())
    });
    let model = make_add_model(&[("a", 1), ("b", 2)]);
    let saved = editor.save(&model, &path, make_external_options()).unwrap();
    assert_eq!((call_count.load(Ordering::Relaxed), saved.tensor_count()), (1, 2));
    assert_eq!(read_tensors(&Model::open(&path).unwrap()), ["a=3", "b=2"]);
}

#[test]
fn replace_updates_the_declared_type() {
    let mut model = make_add_model(&[("a", 1), ("b", 2)]);
    model.replace("a", &Tensor::zeros(DType::UINT8, &[1]).unwrap().into()).unwrap();
    let declared = &model.proto().graph.as_ref().unwrap().value_info[0];
    assert_eq!(declared.value_type(), ValueType::fixed(DType::UINT8, &[1]));
}

#[test]
fn writer_finish_saves_the_written_tensors() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    let mut model = make_add_model(&[("a", 1)]);
    let mut writer = ModelWriter::new(&model, &path).unwrap();
    let mut tensor = make_initializer("b", 2);
    writer.write_tensor(&mut tensor).unwrap();
    model.proto_mut().graph.as_mut().unwrap().initializer.push(tensor);
    assert_eq!(writer.finish(&model, SaveOptions::new()).unwrap().tensor_count(), 2);
    assert_eq!(read_tensors(&Model::open(&path).unwrap()), ["a=1", "b=2"]);
}

#[test]
fn writer_drop_removes_the_temporary_file() {
    let directory = tempfile::tempdir().unwrap();
    let mut writer =
        ModelWriter::new(&make_add_model(&[]), directory.path().join("m.onnx")).unwrap();
    writer.write_tensor(&mut make_initializer("a", 1)).unwrap();
    assert_eq!(list_file_names(directory.path()).len(), 1);
    drop(writer);
    assert!(list_file_names(directory.path()).is_empty());
}

#[test]
fn lookup_rejects_differing_initializers_of_one_name() {
    let model = make_add_model(&[("a", 1), ("b", 2), ("a", 3)]);
    let weights = Weights::from_bytes(model.to_bytes().unwrap(), Format::Onnx, ReadOptions::new());
    let fragments = ["tensor \"a\"", "second tensor"];
    assert_fails(model.tensor("a"), ErrorKind::InvalidArgument, &fragments);
    assert_fails(model.weights()[1].to_value(IfNeeded), ErrorKind::InvalidArgument, &fragments);
    assert_fails(weights.unwrap().get("a", IfNeeded), ErrorKind::InvalidArgument, &fragments);
}

#[test]
fn lookup_accepts_equal_initializers_of_one_name() {
    let tensor = make_add_model(&[("a", 1), ("a", 1)]).tensor("a").unwrap().to_tensor(IfNeeded);
    assert!(tensor.unwrap().as_bytes().unwrap() == [1; LEN]);
}

#[test]
fn save_keeps_differing_initializers_of_one_name() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    make_add_model(&[("a", 1), ("a", 3)]).save(&path, SaveOptions::new()).unwrap();
    assert_eq!(read_tensors(&Model::open(&path).unwrap()), ["a=1", "a=3"]);
}

#[test]
fn save_rejects_moving_differing_initializers_of_one_name() {
    let directory = tempfile::tempdir().unwrap();
    let model = make_add_model(&[("a", 1), ("a", 3)]);
    let result = model.save(directory.path().join("m.onnx"), make_external_options());
    assert_fails(result, ErrorKind::InvalidArgument, &["tensor \"a\"", "second tensor"]);
    assert!(list_file_names(directory.path()).is_empty());
}

#[test]
fn save_moves_equal_initializers_of_one_name() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    make_add_model(&[("a", 1), ("a", 1)]).save(&path, make_external_options()).unwrap();
    let model = Model::open(&path).unwrap();
    assert_eq!(dlferry_codec::internal::count_external_tensors(&model), 2);
    assert_eq!(read_tensors(&model), ["a=1", "a=1"]);
}

#[test]
fn to_bytes_rejects_inlining_differing_initializers_of_one_name() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.onnx");
    make_add_model(&[("a", 1), ("b", 3)]).save(&path, make_external_options()).unwrap();
    let mut model = Model::open(&path).unwrap();
    model.proto_mut().graph.as_mut().unwrap().initializer[1].name = Some("a".into());
    assert_fails(model.to_bytes(), ErrorKind::InvalidArgument, &["second tensor"]);
    model.save(directory.path().join("copy.onnx"), SaveOptions::new()).unwrap();
}

#[test]
fn strip_weights_rejects_differing_initializers_unless_assigned() {
    let model = make_add_model(&[("a", 1), ("a", 3)]);
    let mut editor = ModelEditor::new();
    let result = dlferry_codec::internal::strip_weights(&model, &editor).map(drop);
    assert_fails(result, ErrorKind::InvalidArgument, &["tensor \"a\"", "second tensor"]);
    editor.set_weight_with("a", || Ok(make_tensor(2).into()));
    dlferry_codec::internal::strip_weights(&model, &editor).unwrap();
}

#[test]
fn weights_save_accepts_equal_string_initializers_of_one_name() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("w.npz");
    let mut tensor = TensorProto::default();
    tensor.name = Some("a".into());
    tensor.data_type = Some(data_type::STRING);
    tensor.string_data = vec!["text".into()];
    let mut model = make_add_model(&[]);
    model.proto_mut().graph.as_mut().unwrap().initializer = vec![tensor; 2];
    let weights = Weights::from_bytes(model.to_bytes().unwrap(), Format::Onnx, ReadOptions::new());
    weights.unwrap().save(&path).unwrap();
    let value = Weights::open(&path).unwrap().get("a", IfNeeded).unwrap();
    let Value::Strings(strings) = value else { panic!("expected strings, got {value}") };
    assert_eq!(Vec::from_iter(strings.iter()), [b"text"]);
}
