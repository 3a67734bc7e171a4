//! The inputs of a run, checked against the model and converted to `OrtValue`s.
#![allow(unsafe_code)]

use dlferry_bridge::{CopyReason, DType, Result, Tensor, TensorViewMut, Value, ValueType, bail};
use smallvec::{SmallVec, smallvec};

use super::{binder::InputBinder, invoke::NamedValues};
use crate::{
    api::OwnedValue,
    run::request::Source,
    session::signature::Signature,
    value::{bools, borrow::borrow_as_value, type_check},
};

pub(super) struct Feeds<'a> {
    signature: &'a Signature,
    is_fed: SmallVec<[bool; 16]>,
    pub named: NamedValues,
}

impl<'a> Feeds<'a> {
    #[inline]
    pub fn new(signature: &'a Signature) -> Self {
        let is_fed = smallvec![false; signature.inputs.infos.len()];
        Self { signature, is_fed, named: NamedValues::with_capacity(signature.graph_input_count) }
    }

    /// Adds the input `name`. `index_hint` is its likely index among the model's inputs.
    #[inline]
    pub fn add_input(
        &mut self,
        name: &str,
        index_hint: usize,
        source: &Source<'_>,
        binder: &mut InputBinder<'_>,
    ) -> Result<()> {
        let index = self.signature.inputs.get_index_with_hint(name, index_hint)?;
        self.mark_input_fed(index, name)?;
        let declared = self.signature.inputs.infos[index].value_type();
        let result = if self.signature.overwritten[index] {
            bind_input_copy(source, declared, binder)
        } else {
            bind_input(source, declared, binder)
        };
        self.push_value(index, result)
    }

    /// Adds an input that an output will overwrite, and returns its index. The caller records the
    /// borrowed range.
    pub fn add_in_place_input(
        &mut self,
        name: &str,
        buffer: &mut TensorViewMut<'_>,
    ) -> Result<usize> {
        let index = self.signature.inputs.get_index(name)?;
        self.mark_input_fed(index, name)?;
        let declared = self.signature.inputs.infos[index].value_type();
        let result =
            type_check::check_tensor(declared, buffer.dtype(), buffer.shape()).and_then(|()| {
                if buffer.dtype() == DType::BOOL && buffer.device().is_host() {
                    bools::normalize_bools(buffer.as_bytes_mut()?);
                }
                // SAFETY: `buffer` is borrowed for the whole run, and an overlapping output is
                // copied.
                unsafe { borrow_as_value!(buffer) }.map(Some)
            });
        self.push_value(index, result)?;
        Ok(index)
    }

    #[inline]
    pub fn check_required_inputs(&self) -> Result<()> {
        let inputs = &self.signature.inputs.infos[..self.signature.graph_input_count];
        for (info, is_fed) in inputs.iter().zip(&self.is_fed) {
            if !is_fed && !matches!(info.value_type(), ValueType::Optional(_)) {
                bail!(Name, "input {:?} is missing: expected {}", info.name(), info.value_type());
            }
        }
        Ok(())
    }

    /// Returns `true` if the caller provides the value `name`, even as an absent optional.
    pub fn is_provided(&self, name: &str) -> bool {
        let index = self.signature.inputs.find_index(name);
        index.is_some_and(|index| index < self.signature.graph_input_count || self.is_fed[index])
    }

    #[inline]
    fn mark_input_fed(&mut self, index: usize, name: &str) -> Result<()> {
        if std::mem::replace(&mut self.is_fed[index], true) {
            bail!(Name, "input {name:?} is fed twice; expected one value for each input");
        }
        Ok(())
    }

    #[inline]
    fn push_value(&mut self, index: usize, result: Result<Option<OwnedValue>>) -> Result<()> {
        let io_list = &self.signature.inputs;
        if let Some(value) = result.map_err(|error| io_list.add_error_context(index, error))? {
            self.named.push_entry(io_list.c_names[index].as_ptr(), Some(value));
        }
        Ok(())
    }
}

/// Converts `source` to an `OrtValue`. Returns `None` for an absent optional, which must be
/// omitted.
#[inline]
fn bind_input(
    source: &Source<'_>,
    declared: &ValueType,
    binder: &mut InputBinder<'_>,
) -> Result<Option<OwnedValue>> {
    match source {
        Source::Tensor(tensor) => {
            type_check::check_tensor(declared, tensor.dtype(), tensor.shape())?;
            binder.bind_tensor(tensor).map(Some)
        }
        Source::View(view) => {
            type_check::check_tensor(declared, view.dtype(), view.shape())?;
            binder.bind_view(view).map(Some)
        }
        Source::Value(value) => {
            type_check::check_value(declared, value)?;
            if matches!(**value, Value::None) {
                Ok(None)
            } else {
                binder.bind_value(value, declared).map(Some)
            }
        }
    }
}

/// Binds a copy of `source`, for a read-only input that a kernel may overwrite.
#[cold]
fn bind_input_copy(
    source: &Source<'_>,
    declared: &ValueType,
    binder: &mut InputBinder<'_>,
) -> Result<Option<OwnedValue>> {
    let deep_copy: &dyn Fn() -> Result<Tensor> = match source {
        Source::Tensor(tensor) => &move || tensor.deep_copy(),
        Source::View(view) => &move || view.deep_copy(),
        Source::Value(value) if value.as_tensor().is_ok() => {
            &move || value.as_tensor()?.deep_copy()
        }
        // ONNX Runtime copies the items of a sequence before a kernel receives them.
        Source::Value(_) => return bind_input(source, declared, binder),
    };
    let copy = binder.copy.must_copy(Some(CopyReason::Shared)).and_then(|_| deep_copy());
    let copy =
        copy.map_err(|error| error.context("a BatchNormalization node would overwrite the input"))?;
    bind_input(&Source::Tensor(&copy), declared, binder)
}
