//! The Python classes, functions and constants that a checkpoint's pickle may reference.

use dlferry_bridge::{DType, Result, bail};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Global {
    /// A dict subclass. Its only argument, if it has one, is a dict.
    Mapping,
    /// A callable whose result is represented by its first argument, such as `torch.Size`.
    Wrapper,
    /// A callable whose result is represented by the list of its arguments, such as `complex`.
    Tuple,
    /// `torch.device`, which takes a device type and an optional index.
    Device,
    /// A storage class, with the dtype of its elements.
    Storage(DType),
    /// A dtype. `FLOAT4_E2M1FN` represents PyTorch's pair of two such elements.
    DType(DType),
    /// Takes a storage, offset, shape, strides, `requires_grad`, hooks and optional flags.
    RebuildTensor,
    /// Like `RebuildTensor`, with a dtype before the flags.
    RebuildTensorWithDType,
    /// Takes a tensor and, as an optional fourth argument, attributes.
    RebuildParameter,
    /// Takes a tensor that was moved from an accelerator, its dtype, its device and `requires_grad`.
    RebuildOnDevice,
    /// Takes a rebuild function, `TensorClass`, the function's arguments, and attributes.
    RebuildWithAttributes,
    TensorClass,
}

/// The prefix of each `torch.*Storage` class, with its dtype.
const STORAGE_CLASSES: [(&str, DType); 13] = [
    ("Bool", DType::BOOL),
    ("Byte", DType::UINT8),
    ("Char", DType::INT8),
    ("Short", DType::INT16),
    ("Int", DType::INT32),
    ("Long", DType::INT64),
    ("Half", DType::FLOAT16),
    ("BFloat16", DType::BFLOAT16),
    ("Float", DType::FLOAT32),
    ("Double", DType::FLOAT64),
    ("ComplexFloat", DType::COMPLEX64),
    ("ComplexDouble", DType::COMPLEX128),
    ("Untyped", DType::UINT8),
];

/// Resolves `module.name`, or fails with an error that names it.
pub(super) fn resolve_global(module: &str, name: &str) -> Result<Global> {
    if let Some(global) = find_global(module, name) {
        return Ok(global);
    }
    let hint = match name {
        "_rebuild_qtensor" => "a quantized tensor: save its dequantize() or int_repr()",
        "_rebuild_sparse_tensor" => "a sparse tensor: save its to_dense()",
        "_rebuild_meta_tensor_no_storage" => "a tensor on the meta device, which has no values",
        _ => "never loaded: expected only tensors, numbers, strings and containers of them",
    };
    bail!(Unsupported, "the pickled object {:?} is {hint}", format!("{module:.200}.{name:.200}"))
}

fn find_global(module: &str, name: &str) -> Option<Global> {
    Some(match (module, name) {
        ("collections", "OrderedDict" | "Counter") => Global::Mapping,
        // Protocol 2 uses Python 2's module name, and encodes bytes as a Latin-1 string.
        ("builtins" | "__builtin__", "set" | "frozenset" | "bytes" | "bytearray")
        | ("_codecs", "encode")
        | ("torch", "Size") => Global::Wrapper,
        ("builtins" | "__builtin__", "complex") => Global::Tuple,
        ("torch", "device") => Global::Device,
        ("torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2") => Global::RebuildTensor,
        ("torch._utils", "_rebuild_tensor_v3") => Global::RebuildTensorWithDType,
        ("torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state") => {
            Global::RebuildParameter
        }
        ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor") => Global::RebuildOnDevice,
        ("torch._tensor", "_rebuild_from_type_v2") => Global::RebuildWithAttributes,
        ("torch", "Tensor") | ("torch.nn.parameter", "Parameter") => Global::TensorClass,
        ("torch", "float4_e2m1fn_x2") => Global::DType(DType::FLOAT4_E2M1FN),
        ("torch", "bits8" | "bits1x8" | "bits2x4" | "bits4x2") => Global::DType(DType::UINT8),
        ("torch", "bits16") => Global::DType(DType::UINT16),
        ("torch" | "torch.cuda" | "torch.storage", _) => match name.strip_suffix("Storage") {
            Some(prefix) => Global::Storage(STORAGE_CLASSES.iter().find(|row| row.0 == prefix)?.1),
            None => Global::DType(name.parse().ok().filter(|dtype: &DType| !dtype.is_sub_byte())?),
        },
        _ => return None,
    })
}
