//! Converts sequence and map inputs. ONNX Runtime creates a sequence from its items, and a map from
//! a tensor of keys and a tensor of values.
#![allow(unsafe_code)]

use std::ptr;

use dlferry_bridge::{
    ByteOrder, CopyPolicy, MapKey, Result, StringTensor, Tensor, Value, ValueType, bail,
};
use dlferry_codec::{
    Model,
    proto::{AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto},
};
use once_cell::race::OnceBox;

use crate::{
    OptimizationLevel, SessionOptions,
    api::{OwnedValue, call, create, sys},
    session::load::{self, NativeSession},
    value::elements,
};

pub(super) fn create_container(parts: &[OwnedValue], kind: sys::ONNXType) -> Result<OwnedValue> {
    let pointers: Vec<_> = parts.iter().map(|part| part.ptr().cast_const()).collect();
    // SAFETY: `parts` are valid, and the container retains or copies them.
    unsafe { create!(CreateValue(pointers.as_ptr(), pointers.len(), kind)) }
}

/// Collects the integer keys of a map into one tensor.
pub(super) fn collect_integer_keys(entries: &[(MapKey, Value)]) -> Result<Value> {
    let mut keys = Vec::new();
    for (key, _) in entries {
        let MapKey::Int(key) = key else { bail!(DType, "expected integer keys, but got {key}") };
        keys.push(*key);
    }
    Ok(Tensor::from_vec(keys, &[entries.len() as i64])?.into())
}

/// Collects the string keys of a map into one tensor.
pub(super) fn collect_string_keys(entries: &[(MapKey, Value)]) -> Result<Value> {
    let mut keys = Vec::new();
    for (key, _) in entries {
        let MapKey::String(key) = key else { bail!(DType, "expected string keys, but got {key}") };
        keys.push(key);
    }
    Ok(StringTensor::new(keys, &[entries.len() as i64])?.into())
}

/// Collects the single-element values of a map into one tensor.
pub(super) fn collect_map_values(
    entries: &[(MapKey, Value)],
    declared: &ValueType,
) -> Result<Value> {
    let mut bytes = Vec::new();
    let mut strings = Vec::new();
    for (key, value) in entries {
        match (value, declared) {
            (Value::Tensor(item), ValueType::Tensor(dtype, _))
                if item.dtype() == *dtype && item.len() == 1 =>
            {
                bytes.extend_from_slice(item.as_bytes()?);
            }
            (Value::Strings(item), ValueType::Strings(_)) if item.len() == 1 => {
                strings.extend(item.iter())
            }
            _ => bail!(DType, "expected one element of {declared} at key {key}, but got {value}"),
        }
    }
    let shape = [entries.len() as i64];
    Ok(match declared {
        ValueType::Tensor(dtype, _) => {
            Tensor::from_bytes(bytes, *dtype, &shape, ByteOrder::HOST, CopyPolicy::IfNeeded)?.into()
        }
        _ => StringTensor::new(strings, &shape)?.into(),
    })
}

/// Creates an empty sequence by running a SequenceEmpty node, because the C API cannot create one.
pub(super) fn create_empty_sequence(item_type: &ValueType) -> Result<OwnedValue> {
    /// The session for each of ONNX's element type codes.
    static SESSIONS: [OnceBox<NativeSession>; 32] = [const { OnceBox::new() }; 32];
    let code = match item_type {
        ValueType::Tensor(dtype, _) => Some(dtype.to_onnx()?),
        ValueType::Strings(_) => Some(elements::STRING as i32),
        _ => None,
    };
    let Some(code) = code.filter(|&code| (code as usize) < SESSIONS.len()) else {
        bail!(Unsupported, "ONNX Runtime does not support an empty sequence of {item_type}")
    };
    let session = SESSIONS[code as usize].get_or_try_init(|| load_empty_sequence_model(code))?;
    let name = c"s".as_ptr();
    let mut output = ptr::null_mut();
    // SAFETY: there is one output name and one out-pointer.
    unsafe {
        call!(Run(session.ptr(), ptr::null(), ptr::null(), ptr::null(), 0, &name, 1, &mut output))?;
        OwnedValue::new(output)
    }
}

fn load_empty_sequence_model(code: i32) -> Result<Box<NativeSession>> {
    let dtype = AttributeProto::int("dtype", code.into());
    let node = NodeProto::new("SequenceEmpty", [], ["s"]).with(dtype);
    let graph =
        GraphProto::new("empty", [node], [], [ValueInfoProto::new("s", &ValueType::Unknown)?]);
    let opset = 17;
    let model = Model::new(ModelProto::new(graph, opset)).to_bytes()?;
    let options = SessionOptions::new().threads(1).optimization(OptimizationLevel::None);
    Ok(Box::new(load::load_bytes(&model, &options)?.session))
}
