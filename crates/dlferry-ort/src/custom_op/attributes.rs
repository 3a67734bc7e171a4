//! Reads node attributes. ONNX Runtime has one API for kernel creation and another for shape
//! inference.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char},
    marker::PhantomData,
    ptr, slice,
};

use dlferry_bridge::{Access, CopyPolicy, Error, Result, Tensor, error};
use sys::OrtOpAttrType as Kind;

use crate::{
    Attribute,
    api::{OwnedValue, call, create, get, get_code, get_default_allocator, sys, to_c_string},
    value::{elements, raw_tensor::RawTensor, strings},
};

/// The attributes of one node, passed to the closures of a [`CustomOp`](crate::CustomOp).
#[derive(Debug)]
pub struct Attributes<'a> {
    source: Source,
    borrow: PhantomData<&'a ()>,
}

#[derive(Debug)]
pub(super) enum Source {
    Kernel(*const sys::OrtKernelInfo),
    Inference(*const sys::OrtShapeInferContext),
}

impl Attributes<'_> {
    /// # Safety
    /// The object that `source` points to must outlive the result.
    pub(super) unsafe fn new(source: Source) -> Self {
        Self { source, borrow: PhantomData }
    }

    /// Returns the attribute `name` as a `T`: `f32`, `i64`, `String`, a `Vec` of one of those, or a
    /// `Tensor`.
    ///
    /// # Errors
    /// `Name` if the attribute is missing, and `DType` if it has another type.
    pub fn get<T: TryFrom<Attribute, Error = Error>>(&self, name: &str) -> Result<T> {
        self.find_typed_attribute(name)?
            .ok_or_else(|| error!(Name, "attribute {name:?} is missing from the node"))
    }

    /// Returns the attribute `name` as [`get`](Self::get) does, or `default` if it is missing.
    ///
    /// # Errors
    /// `DType` if the attribute has another type.
    pub fn get_or<T: TryFrom<Attribute, Error = Error>>(
        &self,
        name: &str,
        default: T,
    ) -> Result<T> {
        Ok(self.find_typed_attribute(name)?.unwrap_or(default))
    }

    /// Returns the attribute `name` with any type, or `None` if the node does not have it.
    ///
    /// # Errors
    /// `DType` for a subgraph or another unsupported type, and `InvalidArgument` for a NUL in
    /// `name`.
    pub fn find(&self, name: &str) -> Result<Option<Attribute>> {
        let c_name = to_c_string(name)?;
        // SAFETY: the source is valid.
        let result = unsafe {
            match self.source {
                Source::Kernel(info) => read_kernel_attribute(info, c_name.as_ptr()),
                Source::Inference(context) => read_inference_attribute(context, c_name.as_ptr()),
            }
        };
        result.map_err(|error| error.context(format_args!("attribute {name:?}")))
    }

    fn find_typed_attribute<T: TryFrom<Attribute, Error = Error>>(
        &self,
        name: &str,
    ) -> Result<Option<T>> {
        let converted = self.find(name)?.map(T::try_from).transpose();
        converted.map_err(|error| error.context(format_args!("attribute {name:?}")))
    }
}

fn make_unsupported_type_error() -> Error {
    error!(
        DType,
        "expected numbers, strings or a tensor, got a subgraph or another unsupported type"
    )
}

/// Reads an attribute during kernel creation. This API cannot query the type, so each type is
/// tried.
///
/// # Safety
/// `info` must be valid, and `name` must be a C string.
unsafe fn read_kernel_attribute(
    info: *const sys::OrtKernelInfo,
    name: *const c_char,
) -> Result<Option<Attribute>> {
    macro_rules! list {
        ($function:ident, $zero:expr) => {{
            let mut len = 0;
            call!($function(info, name, ptr::null_mut(), &mut len)).and_then(|()| {
                let mut list = vec![$zero; len];
                call!($function(info, name, list.as_mut_ptr().cast(), &mut len)).map(|()| list)
            })
        }};
    }
    // SAFETY: the arguments are valid, each buffer has the queried length, and the caller of the C
    // function owns the strings and their array.
    unsafe {
        match get!(KernelInfoGetAttribute_float(info, name)) {
            Ok(value) => return Ok(Some(Attribute::Float(value))),
            // A missing attribute and a type mismatch have the same error code, so only the message
            // distinguishes them.
            Err(error) if error.to_string().contains("No attribute with") => return Ok(None),
            Err(_) => {}
        }
        if let Ok(value) = get!(KernelInfoGetAttribute_int64(info, name)) {
            return Ok(Some(Attribute::Int(value)));
        }
        if let Ok(mut text) = list!(KernelInfoGetAttribute_string, 0u8) {
            // ONNX Runtime adds a terminating NUL.
            text.pop();
            return Ok(Some(Attribute::String(text)));
        }
        let allocator = get_default_allocator()?;
        if let Ok(value) = create!(KernelInfoGetAttribute_tensor(info, name, allocator)) {
            return extract_tensor_attribute(value).map(Some);
        }
        let (mut raw_strings, mut len) = (ptr::null_mut(), 0);
        let strings = call!(KernelInfoGetAttributeArray_string(
            info,
            name,
            allocator,
            &mut raw_strings,
            &mut len
        ));
        let strings = strings.map(|()| {
            let free_pointer =
                |pointer: *mut c_char| drop(call!(AllocatorFree(allocator, pointer.cast())));
            if raw_strings.is_null() {
                return Vec::new();
            }
            let pointers = slice::from_raw_parts(raw_strings, len);
            let strings =
                pointers.iter().map(|&text| CStr::from_ptr(text).to_bytes().to_vec()).collect();
            pointers.iter().copied().for_each(free_pointer);
            free_pointer(raw_strings.cast());
            strings
        });
        let lists = [
            list!(KernelInfoGetAttributeArray_float, 0f32).map(Attribute::Floats),
            list!(KernelInfoGetAttributeArray_int64, 0i64).map(Attribute::Ints),
            strings.map(Attribute::Strings),
        ];
        // Reading a list with another element type may succeed with an empty list, so the first
        // non-empty list is preferred.
        let (empty, non_empty): (Vec<_>, Vec<_>) =
            lists.into_iter().flatten().partition(Attribute::is_empty_list);
        let attribute = non_empty.into_iter().chain(empty).next();
        attribute.map(Some).ok_or_else(make_unsupported_type_error)
    }
}

/// # Safety
/// `context` must be valid, and `name` must be a C string.
unsafe fn read_inference_attribute(
    context: *const sys::OrtShapeInferContext,
    name: *const c_char,
) -> Result<Option<Attribute>> {
    // SAFETY: the attribute belongs to the context, and each buffer is passed with its size.
    unsafe {
        let Ok(attribute) = get!(ShapeInferContext_GetAttribute(context, name)) else {
            return Ok(None);
        };
        macro_rules! read {
            ($kind:ident, $zero:expr) => {{
                let mut placeholder = 0i64;
                let mut nbytes = 0;
                // This call queries the size, and fails unless the size is 0.
                let _ = call!(ReadOpAttr(
                    attribute,
                    Kind::$kind,
                    (&raw mut placeholder).cast(),
                    0,
                    &mut nbytes
                ));
                let mut list = vec![$zero; nbytes / size_of_val(&$zero)];
                call!(ReadOpAttr(
                    attribute,
                    Kind::$kind,
                    list.as_mut_ptr().cast(),
                    nbytes,
                    &mut nbytes
                ))?;
                list
            }};
        }
        let code =
            get_code!(OpAttr_GetType(attribute)).map_err(|_| make_unsupported_type_error())?;
        let has_type = |kind: Kind| code == kind as i32;
        Ok(Some(if has_type(Kind::ORT_OP_ATTR_FLOAT) {
            Attribute::Float(
                read!(ORT_OP_ATTR_FLOAT, 0f32).pop().ok_or_else(make_unsupported_type_error)?,
            )
        } else if has_type(Kind::ORT_OP_ATTR_INT) {
            Attribute::Int(
                read!(ORT_OP_ATTR_INT, 0i64).pop().ok_or_else(make_unsupported_type_error)?,
            )
        } else if has_type(Kind::ORT_OP_ATTR_STRING) {
            Attribute::String(read!(ORT_OP_ATTR_STRING, 0u8))
        } else if has_type(Kind::ORT_OP_ATTR_FLOATS) {
            Attribute::Floats(read!(ORT_OP_ATTR_FLOATS, 0f32))
        } else if has_type(Kind::ORT_OP_ATTR_INTS) {
            Attribute::Ints(read!(ORT_OP_ATTR_INTS, 0i64))
        } else if has_type(Kind::ORT_OP_ATTR_STRINGS) {
            let joined = read!(ORT_OP_ATTR_STRINGS, 0u8);
            let strings = joined.split_inclusive(|&byte| byte == 0);
            Attribute::Strings(strings.map(|text| text[..text.len() - 1].to_vec()).collect())
        } else if has_type(Kind::ORT_OP_ATTR_TENSOR) {
            extract_tensor_attribute(create!(OpAttr_GetTensorAttributeAsOrtValue(attribute))?)?
        } else {
            return Err(make_unsupported_type_error());
        }))
    }
}

/// # Safety
/// `value` must be a tensor that owns its memory, which must be host memory.
unsafe fn extract_tensor_attribute(value: OwnedValue) -> Result<Attribute> {
    // SAFETY: `value` is a valid tensor, and becomes the owner of the memory that it describes.
    unsafe {
        let (code, shape) = elements::get_type_and_shape(value.ptr())?;
        if code == elements::STRING as i32 {
            return strings::read_elements(value.ptr(), shape).map(Attribute::StringTensor);
        }
        let parts = RawTensor::from_typed_value(value.ptr(), code, shape)?.to_parts();
        Tensor::from_raw_parts(parts, Access::Exclusive, value, CopyPolicy::IfNeeded)
            .map(Attribute::Tensor)
    }
}
