//! NumPy conversions that DLPack cannot express: the dtypes of ml_dtypes, non-native byte order,
//! and strides that are not a multiple of the element size.
#![allow(unsafe_code)]

use once_cell::race::OnceBox;
use pyo3::{
    prelude::*,
    types::{PyDict, PyInt},
};

use super::{
    buffer_export::{TensorBuffer, get_buffer_format},
    buffer_import::from_buffer,
    errors::{get_type_name, make_masked_array_error, to_buffer_error},
    gil::detach_if_large,
    import_result::ImportResult,
    ml_dtypes,
    numpy_abi::{NumpyApi, PlainArray, get_type_number},
    once::LazyModule,
    shutdown::CallGuard,
};
use crate::{Access, ByteOrder, CopyPolicy, DType, RawParts, Result, Tensor, bail, error, intern};

/// The values of NumPy's `dtype.kind` for objects, bytes, and fixed- and variable-width strings.
pub(super) const STRING_KINDS: &str = "OSUT";
/// The values of NumPy's `dtype.kind` for timedelta and datetime.
const TIME_KINDS: &str = "mM";

static NUMPY: LazyModule = LazyModule::new("numpy");
static ML_DTYPES: LazyModule = LazyModule::new("ml_dtypes");

/// Imports any object that NumPy can convert to an array.
pub(super) fn from_array<'py>(
    object: &Bound<'py, PyAny>,
    copy: CopyPolicy,
) -> PyResult<ImportResult<'py>> {
    let py = object.py();
    let array = to_array_without_nulls(object)?;
    let numpy_dtype = array.getattr(intern!(py, "dtype"))?;
    let kind: char = numpy_dtype.getattr(intern!(py, "kind"))?.extract()?;
    if STRING_KINDS.contains(kind) {
        return Ok(ImportResult::Strings(array));
    }
    if copy == CopyPolicy::Never && !is_memory_shared(object, &array)? {
        return Err(to_buffer_error(error!(
            Dlpack,
            "a copy is needed but not allowed: converting {} to an array copies it",
            get_type_name(object)
        )));
    }
    let scalar_type = numpy_dtype.getattr(intern!(py, "type"))?;
    if scalar_type.is(NUMPY.get(py)?.getattr(intern!(py, "void"))?)
        || TIME_KINDS.contains(kind)
        || numpy_dtype.getattr(intern!(py, "names"))?.is_truthy()?
    {
        return Err(error!(DType, "expected a numeric dtype, got {numpy_dtype}").into());
    }
    // `dtype.name` is slow to compute, and is needed only for types with C names, such as longlong.
    let dtype: DType =
        match scalar_type.getattr(intern!(py, "__name__"))?.extract::<&str>()?.parse() {
            Ok(dtype) => dtype,
            Err(_) => numpy_dtype.getattr(intern!(py, "name"))?.extract::<&str>()?.parse()?,
        };
    ml_dtypes::cache_type_number(dtype, &numpy_dtype)?;
    let is_native = numpy_dtype.getattr(intern!(py, "isnative"))?.is_truthy()?;
    let order = if is_native {
        ByteOrder::HOST
    } else if ByteOrder::HOST == ByteOrder::Little {
        ByteOrder::Big
    } else {
        ByteOrder::Little
    };
    // A view with a void dtype of the same item size lets the buffer protocol export any dtype,
    // with any strides.
    let item_size = numpy_dtype.getattr(intern!(py, "itemsize"))?;
    let items = array.call_method1(intern!(py, "view"), (format!("V{item_size}"),))?;
    from_buffer(&items, Some((dtype, order)), copy).map(ImportResult::Tensor)
}

/// Shares the memory of `array` if its dtype is a cached one of ml_dtypes.
pub(super) fn from_ml_dtypes_array(mut array: PlainArray<'_, '_>) -> Option<Result<Tensor>> {
    let dtype = ml_dtypes::find_dtype(array.type_number)?;
    array.type_number = get_type_number(get_storage_dtype(dtype).ok()?)?;
    Some(reinterpret_elements(&array.to_tensor(CopyPolicy::Never)?.ok()?, dtype))
}

/// Converts `object` to a NumPy array. Rejects missing values, because NumPy would silently drop a
/// mask, and Arrow would convert a null to NaN.
fn to_array_without_nulls<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let py = object.py();
    let numpy = NUMPY.get(py)?;
    if let Some(null_count) = object.getattr_opt(intern!(py, "null_count"))? {
        let null_count = if null_count.is_callable() { null_count.call0()? } else { null_count };
        if null_count.is_instance_of::<PyInt>() && null_count.is_truthy()? {
            return Err(error!(
                DType,
                "expected an array without nulls, got {} with a null count of {null_count}",
                get_type_name(object)
            )
            .into());
        }
    }
    let array = numpy.call_method1(intern!(py, "asanyarray"), (object,))?;
    if array.get_type().hasattr(intern!(py, "recordmask"))? {
        return Err(make_masked_array_error());
    }
    numpy.call_method1(intern!(py, "asarray"), (array,))
}

/// Returns whether `array` shares the memory of `object`. Many `__array__` methods have no `copy`
/// parameter, so this converts `object` a second time and compares the addresses.
fn is_memory_shared(object: &Bound<'_, PyAny>, array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let numpy = NUMPY.get(object.py())?;
    let is_numpy_instance = |class| object.is_instance(&numpy.getattr(class)?);
    if is_numpy_instance("ndarray")?
        || is_numpy_instance("generic")?
        || array.getattr("size")?.eq(0)?
    {
        return Ok(true);
    }
    let get_address =
        |array: &Bound<'_, PyAny>| array.getattr("ctypes")?.getattr("data")?.extract::<usize>();
    Ok(get_address(&numpy.call_method1("asarray", (object,))?)? == get_address(array)?)
}

/// Converts a host tensor to a NumPy array that shares its memory. The dtype comes from ml_dtypes
/// if NumPy lacks it. Packed sub-byte elements are copied, because NumPy stores one per byte.
///
/// # Errors
/// Raises `BufferError` if `tensor` is on a device or `copy` forbids a required copy, `TypeError`
/// if neither NumPy nor ml_dtypes has the dtype, and `ImportError` if a required package is
/// missing.
pub fn to_numpy<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    copy: CopyPolicy,
) -> PyResult<Bound<'py, PyAny>> {
    let _guard = CallGuard::start(py);
    let elements = detach_if_large(py, tensor.nbytes(), || to_numpy_layout(tensor, copy))?;
    let dtype = tensor.dtype();
    let is_reinterpreted = elements.dtype() != dtype;
    let buffer = TensorBuffer::new(elements)?;
    if !is_reinterpreted {
        return buffer.into_array(py);
    }
    if let type_number @ Some(_) = ml_dtypes::find_type_number(dtype)
        && NumpyApi::get_or_load(py)?.is_some()
    {
        // SAFETY: `type_number` is that of `dtype`, which is as wide as the buffer's items.
        return unsafe { buffer.into_array_of_type(py, type_number) };
    }
    let numpy_dtype = get_numpy_dtype(py, &dtype.to_string())?;
    ml_dtypes::cache_type_number(dtype, &numpy_dtype)?;
    buffer.into_array(py)?.call_method1(intern!(py, "view"), (numpy_dtype,))
}

/// Implements `__array__` for `tensor`.
pub fn as_array<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    dtype: Option<Bound<'py, PyAny>>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    let array = to_numpy(py, tensor, copy.into())?;
    let Some(dtype) = dtype else { return Ok(array) };
    if array.getattr(intern!(py, "dtype"))?.eq(&dtype)? {
        return Ok(array);
    }
    if copy == Some(false) {
        let actual = tensor.dtype();
        let requested = NUMPY.get(py)?.call_method1("dtype", (dtype,))?;
        return Err(to_buffer_error(error!(
            DType,
            "a copy is needed but not allowed: requested dtype {requested}, the tensor has {actual}"
        )));
    }
    array.call_method1(intern!(py, "astype"), (dtype,))
}

/// Returns the NumPy or ml_dtypes dtype for the dlferry dtype `name`.
pub fn get_numpy_dtype<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    static CACHE: OnceBox<Py<PyDict>> = OnceBox::new();
    let cache = CACHE.get_or_init(|| Box::new(PyDict::new(py).unbind())).bind(py);
    if let Some(dtype) = cache.get_item(name)? {
        return Ok(dtype);
    }
    let dtype = find_numpy_dtype(py, name)?;
    cache.set_item(name, &dtype)?;
    Ok(dtype)
}

fn find_numpy_dtype<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    let numpy = NUMPY.get(py)?;
    // NumPy's float128 is the platform's long double, not the IEEE 128-bit format.
    if name == "bool" || (name != "float128" && numpy.hasattr(name)?) {
        return numpy.call_method1(intern!(py, "dtype"), (name,));
    }
    match ML_DTYPES.get(py)?.getattr_opt(name)? {
        Some(class) => numpy.call_method1(intern!(py, "dtype"), (class,)),
        None => Err(error!(DType, "neither NumPy nor ml_dtypes has a dtype for {name}").into()),
    }
}

/// Unpacks `tensor` to at least one byte per element. A dtype without a buffer format is replaced
/// by the unsigned integer of the same width.
fn to_numpy_layout(tensor: &Tensor, copy: CopyPolicy) -> Result<Tensor> {
    let tensor = tensor.unpack(copy)?;
    if get_buffer_format(tensor.dtype()).is_some() {
        return Ok(tensor);
    }
    let storage_dtype = get_storage_dtype(tensor.dtype())?;
    reinterpret_elements(&tensor, storage_dtype)
}

/// Returns the unsigned integer that is as wide as a padded element of `dtype`.
fn get_storage_dtype(dtype: DType) -> Result<DType> {
    Ok(match dtype.bits() {
        ..=8 => DType::UINT8,
        16 => DType::UINT16,
        32 => DType::UINT32,
        _ => bail!(DType, "NumPy has no dtype for {dtype}"),
    })
}

/// Returns the padded elements of `tensor` as `dtype`, which must have the same width in bytes.
fn reinterpret_elements(tensor: &Tensor, dtype: DType) -> Result<Tensor> {
    assert_eq!(dtype.bits(), tensor.dtype().get_padded_bytes() * 8);
    let parts = RawParts { dtype, padded: false, ..tensor.descriptor().to_raw_parts() };
    let access = if tensor.is_readonly() { Access::Protected } else { Access::Writable };
    // SAFETY: `parts` describes the memory of `tensor` at the same element width, and the clone
    // keeps it alive. If `dtype` needs a stricter alignment, the elements are copied.
    unsafe { Tensor::from_raw_parts(parts, access, tensor.clone(), CopyPolicy::IfNeeded) }
}
