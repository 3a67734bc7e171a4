//! The declaration of one input or output of a custom operator.

use dlferry_bridge::{DType, Result};

use crate::{api::sys, value::elements};

/// An input or output of a [`CustomOp`](crate::CustomOp). A [`DType`] converts to a required port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Port {
    elements: ElementType,
    count: Arity,
    pub(super) mixed: bool,
    pub(super) on_host: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ElementType {
    Any,
    Strings,
    Numbers(DType),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Arity {
    One,
    Optional,
    AtLeast(u16),
}

impl Port {
    /// Creates a port for one tensor of `dtype`.
    pub fn new(dtype: DType) -> Self {
        Self { elements: ElementType::Numbers(dtype), ..Self::any() }
    }

    /// Creates a port for one tensor of any dtype, or of strings. Such an output has the dtype of
    /// the last such input, unless [inference](crate::CustomOp::infer) sets another.
    pub fn any() -> Self {
        Self { elements: ElementType::Any, count: Arity::One, mixed: false, on_host: false }
    }

    /// Creates a port for one string tensor.
    pub fn strings() -> Self {
        Self { elements: ElementType::Strings, ..Self::any() }
    }

    /// Allows a node to omit this port.
    pub fn optional(self) -> Self {
        Self { count: Arity::Optional, ..self }
    }

    /// Makes this port accept `min_count` or more tensors of one dtype. A variadic port must be
    /// last.
    pub fn variadic(self, min_count: u16) -> Self {
        Self { count: Arity::AtLeast(min_count), ..self }
    }

    /// Allows the tensors of a variadic port to differ in dtype.
    pub fn mixed(self) -> Self {
        Self { mixed: true, ..self }
    }

    /// Requests this input in host memory, even if the operator runs on another device.
    pub fn on_host(self) -> Self {
        Self { on_host: true, ..self }
    }

    pub(super) fn min_count(self) -> Option<u16> {
        if let Arity::AtLeast(count) = self.count { Some(count) } else { None }
    }

    pub(super) fn is_optional(self) -> bool {
        self.count == Arity::Optional
    }

    pub(super) fn is_any(self) -> bool {
        self.elements == ElementType::Any
    }

    pub(super) fn get_element_type(self) -> Result<sys::ONNXTensorElementDataType> {
        match self.elements {
            ElementType::Any => {
                Ok(sys::ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)
            }
            ElementType::Strings => Ok(elements::STRING),
            ElementType::Numbers(dtype) => elements::encode_dtype(dtype),
        }
    }
}

impl From<DType> for Port {
    fn from(dtype: DType) -> Self {
        Self::new(dtype)
    }
}
