//! Native kernels for the sequence operators that only move items. ONNX Runtime would copy the
//! whole sequence in and out for each node.

use std::rc::Rc;

use dlferry_bridge::{Result, Scalar, Tensor, Value, bail, error};
use dlferry_codec::proto::NodeProto;

use crate::ops::framework::NativeInputs;

fn take_input(inputs: &mut NativeInputs, index: usize) -> Result<Rc<Value>> {
    let input = inputs.get_mut(index).and_then(Option::take);
    input.ok_or_else(|| error!(Malformed, "required input {index} is missing"))
}

fn get_items(sequence: &Value) -> Result<&Vec<Value>> {
    match sequence {
        Value::Sequence(items) => Ok(items),
        other => bail!(DType, "input 0 must be a sequence, got {other}"),
    }
}

fn take_items(inputs: &mut NativeInputs) -> Result<Vec<Value>> {
    match Rc::unwrap_or_clone(take_input(inputs, 0)?) {
        Value::Sequence(items) => Ok(items),
        other => get_items(&other).cloned(),
    }
}

/// Resolves the position in `input`, or `default`, to an index below `end` in a sequence of `len`
/// items.
fn resolve_position(
    input: Option<&Rc<Value>>,
    default: i64,
    len: usize,
    end: usize,
) -> Result<usize> {
    let position = match input.map(|input| input.as_tensor()).transpose()? {
        None => default,
        Some(tensor) => match tensor.scalars()?.next() {
            Some(Scalar::Int(position)) if tensor.len() == 1 => position,
            _ => bail!(
                DType,
                "`position` must be a single signed integer, got {} elements of {}",
                tensor.len(),
                tensor.dtype()
            ),
        },
    };
    let normalized = if position < 0 { position + len as i64 } else { position };
    let index = usize::try_from(normalized).ok().filter(|&index| index < end);
    index.ok_or_else(|| {
        error!(
            OutOfRange,
            "`position` must be in -{len}..{end} for a sequence of {len} items, got {position}"
        )
    })
}

pub fn run_sequence_construct(_: &NodeProto, inputs: NativeInputs) -> Result<Value> {
    Ok(Value::Sequence(inputs.into_iter().flatten().map(Rc::unwrap_or_clone).collect()))
}

pub fn run_sequence_insert(_: &NodeProto, mut inputs: NativeInputs) -> Result<Value> {
    let mut items = take_items(&mut inputs)?;
    let len = items.len();
    let index = resolve_position(inputs.get(2).and_then(Option::as_ref), len as i64, len, len + 1)?;
    items.insert(index, Rc::unwrap_or_clone(take_input(&mut inputs, 1)?));
    Ok(Value::Sequence(items))
}

pub fn run_sequence_erase(_: &NodeProto, mut inputs: NativeInputs) -> Result<Value> {
    let mut items = take_items(&mut inputs)?;
    let index =
        resolve_position(inputs.get(1).and_then(Option::as_ref), -1, items.len(), items.len())?;
    items.remove(index);
    Ok(Value::Sequence(items))
}

pub fn run_sequence_at(_: &NodeProto, mut inputs: NativeInputs) -> Result<Value> {
    let sequence = take_input(&mut inputs, 0)?;
    let items = get_items(&sequence)?;
    let index = resolve_position(Some(&take_input(&mut inputs, 1)?), 0, items.len(), items.len())?;
    Ok(items[index].clone())
}

pub fn run_sequence_length(_: &NodeProto, mut inputs: NativeInputs) -> Result<Value> {
    let len = get_items(&*take_input(&mut inputs, 0)?)?.len();
    Ok(Tensor::from_slice(&[len as i64], &[])?.into())
}
