//! Reads and creates NumPy arrays through NumPy's binary interface, which takes a fraction of the
//! time of DLPack or the buffer protocol.
//!
//! Only the fields and functions that NumPy 1 and 2 share are declared. With any other ABI version
//! the callers use Python's protocols. The `numpy` crate is not used, because it initializes its
//! function table under a lock that a forked child could inherit.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int, c_long, c_uint, c_void},
    mem, ptr, slice,
};

use dlpark::AllocationDeleter;
use once_cell::race::OnceBox;
use pyo3::{
    ffi::{self, PyObject},
    prelude::*,
    types::{PyCapsule, PyType},
};
use smallvec::SmallVec;

use crate::{
    Access, CopyPolicy, DType, RawParts, Result, Tensor,
    tensor::{layout::Dims, storage::Owner},
};

/// The fields of `PyArrayObject` after the object header.
#[repr(C)]
struct ArrayFields {
    data: *mut c_void,
    rank: c_int,
    shape: *const isize,
    _strides: *const isize,
    base: *mut PyObject,
    descriptor: *mut PyObject,
    flags: c_int,
}

/// The leading fields of `PyArray_Descr` after the object header.
#[repr(C)]
struct DescriptorFields {
    _scalar_type: *mut PyObject,
    kind: u8,
    _code: u8,
    byte_order: u8,
    _flags: u8,
    type_number: c_int,
}

const C_CONTIGUOUS: c_int = 0x1;
const ALIGNED: c_int = 0x100;
const WRITEABLE: c_int = 0x400;

pub(super) const OBJECT_TYPE_NUMBER: c_int = 17;
pub(super) const UNICODE_TYPE_NUMBER: c_int = 19;
/// NumPy's int64 is C's `long` where that has 64 bits, and is a distinct type from `long long`.
pub(super) const IS_LONG_64_BITS: bool = size_of::<c_long>() == 8;

/// NumPy's type numbers. Where two C types have one width, the first is NumPy's choice for it.
const TYPE_NUMBERS: [(c_int, DType); 16] = [
    (11, DType::FLOAT32),
    (7, if IS_LONG_64_BITS { DType::INT64 } else { DType::INT32 }),
    (8, if IS_LONG_64_BITS { DType::UINT64 } else { DType::UINT32 }),
    (0, DType::BOOL),
    (1, DType::INT8),
    (2, DType::UINT8),
    (3, DType::INT16),
    (4, DType::UINT16),
    (5, DType::INT32),
    (6, DType::UINT32),
    (9, DType::INT64),
    (10, DType::UINT64),
    (12, DType::FLOAT64),
    (14, DType::COMPLEX64),
    (15, DType::COMPLEX128),
    (23, DType::FLOAT16),
];

/// Returns NumPy's type number for `dtype`, if NumPy has that dtype.
#[inline]
pub(super) fn get_type_number(dtype: DType) -> Option<c_int> {
    TYPE_NUMBERS.iter().find(|entry| entry.1 == dtype).map(|entry| entry.0)
}

/// The signature of `PyArray_New`.
type NewArray = unsafe extern "C" fn(
    class: *mut PyObject,
    rank: c_int,
    shape: *const isize,
    type_number: c_int,
    strides: *const isize,
    data: *mut c_void,
    item_size: c_int,
    flags: c_int,
    parent: *mut PyObject,
) -> *mut PyObject;

/// The signature of `PyArray_SetBaseObject`, which takes ownership of `base` even if it fails.
type SetBase = unsafe extern "C" fn(array: *mut PyObject, base: *mut PyObject) -> c_int;

/// Contains `None` if NumPy has an unknown ABI.
static API: OnceBox<Option<NumpyApi>> = OnceBox::new();

/// The entries of NumPy's function table that dlferry uses.
pub(super) struct NumpyApi {
    array_type: Py<PyType>,
    /// The size of an object's header, which depends on how the interpreter was built.
    header_bytes: usize,
    new_array: NewArray,
    set_base: SetBase,
}

impl NumpyApi {
    /// Returns the table, and imports NumPy on the first call. Returns `None` for an unknown ABI.
    #[inline]
    pub fn get_or_load(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        let load = || py.import("numpy").map(|numpy| Box::new(Self::from_module(&numpy)));
        Ok(API.get_or_try_init(load)?.as_ref())
    }

    #[cold]
    fn from_module(numpy: &Bound<'_, PyModule>) -> Option<Self> {
        let py = numpy.py();
        let read_table = |name| py.import(name)?.getattr("_ARRAY_API");
        let capsule = read_table("numpy._core._multiarray_umath")
            .or_else(|_| read_table("numpy.core._multiarray_umath"));
        let capsule = capsule.ok()?.cast_into::<PyCapsule>().ok()?;
        let table = capsule.pointer_checked(None).ok()?.cast::<*const c_void>();
        let header_bytes = py.get_type::<PyAny>().getattr("__basicsize__").ok()?.extract().ok()?;
        // SAFETY: the table is static. Entry 0 is the ABI version's getter in every version, and
        // the other indices are those of the two versions that are accepted.
        unsafe {
            let get_entry = |index| table.add(index).read();
            let get_version: unsafe extern "C" fn() -> c_uint = mem::transmute(get_entry(0));
            if ![0x0100_0009, 0x0200_0000].contains(&get_version()) {
                return None;
            }
            let array_type = Bound::from_borrowed_ptr(py, get_entry(2).cast_mut().cast());
            Some(Self {
                array_type: array_type.cast_into::<PyType>().ok()?.unbind(),
                header_bytes,
                new_array: mem::transmute::<*const c_void, NewArray>(get_entry(93)),
                set_base: mem::transmute::<*const c_void, SetBase>(get_entry(282)),
            })
        }
    }

    /// Creates an array over the memory at `data`, which `base` keeps alive.
    ///
    /// # Safety
    /// `data`, `type_number`, `shape` and the byte `strides` must describe memory that is valid
    /// while `base` is alive, and writable if `is_writable`.
    #[inline]
    pub unsafe fn wrap_memory<'py>(
        &self,
        base: &Bound<'py, PyAny>,
        data: *mut c_void,
        type_number: c_int,
        (shape, strides): (&[isize], &[isize]),
        is_writable: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let flags = if is_writable { WRITEABLE } else { 0 };
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let array =
                self.create_array(base.py(), type_number, shape, strides.as_ptr(), data, flags)?;
            if (self.set_base)(array.as_ptr(), base.clone().into_ptr()) != 0 {
                return Err(PyErr::fetch(base.py()));
            }
            Ok(array)
        }
    }

    /// Copies a contiguous host tensor to an array that owns its memory. Returns `None` for any
    /// other tensor, and if NumPy lacks the dtype.
    #[inline]
    pub fn copy_tensor<'py>(
        &self,
        py: Python<'py>,
        tensor: &Tensor,
    ) -> Option<PyResult<Bound<'py, PyAny>>> {
        let (type_number, bytes) = (get_type_number(tensor.dtype())?, tensor.as_bytes().ok()?);
        // SAFETY: NumPy allocates row-major memory for the tensor's dtype and shape, which is as
        // long as `bytes`.
        Some(unsafe {
            self.allocate_array(py, type_number, tensor.shape()).map(|(array, data)| {
                data.cast::<u8>().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                array
            })
        })
    }

    /// Creates an object array of `shape` from `items`, which are in row-major order.
    pub fn create_object_array<'py>(
        &self,
        py: Python<'py>,
        shape: &[i64],
        items: impl Iterator<Item = PyResult<Bound<'py, PyAny>>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (array, data) = self.allocate_array(py, OBJECT_TYPE_NUMBER, shape)?;
        for (index, item) in (0..shape.iter().product::<i64>() as usize).zip(items) {
            // SAFETY: NumPy allocates a null pointer for each element, which it can release as it
            // is, and no other code has a reference to the array.
            unsafe { data.cast::<*mut PyObject>().add(index).write(item?.into_ptr()) };
        }
        Ok(array)
    }

    /// Returns a new row-major array and the address of its elements, which the caller must write.
    #[inline]
    fn allocate_array<'py>(
        &self,
        py: Python<'py>,
        type_number: c_int,
        shape: &[i64],
    ) -> PyResult<(Bound<'py, PyAny>, *mut c_void)> {
        // NumPy rejects the negative length that replaces one that is too large.
        let shape: SmallVec<[isize; 8]> =
            shape.iter().map(|&dim| dim.try_into().unwrap_or(-1)).collect();
        // SAFETY: the strides and the data are both null, and the result is an array.
        unsafe {
            let array =
                self.create_array(py, type_number, &shape, ptr::null(), ptr::null_mut(), 0)?;
            let data = self.get_fields::<ArrayFields>(array.as_ptr()).data;
            Ok((array, data))
        }
    }

    /// # Safety
    /// `strides` and `data` must both be null, or describe valid memory together with `shape`.
    #[inline]
    unsafe fn create_array<'py>(
        &self,
        py: Python<'py>,
        type_number: c_int,
        shape: &[isize],
        strides: *const isize,
        data: *mut c_void,
        flags: c_int,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (class, rank, shape) = (self.array_type.as_ptr(), shape.len() as c_int, shape.as_ptr());
        let parent = ptr::null_mut();
        // SAFETY: NumPy copies the shape and the strides, and returns a new reference or null.
        unsafe {
            let array =
                (self.new_array)(class, rank, shape, type_number, strides, data, 0, flags, parent);
            Bound::from_owned_ptr_or_err(py, array)
        }
    }

    /// # Safety
    /// `T` must be the leading fields of `object`, which must be alive during `'a`.
    #[inline]
    unsafe fn get_fields<'a, T>(&self, object: *mut PyObject) -> &'a T {
        // SAFETY: the caller upholds this function's contract.
        unsafe { &*object.byte_add(self.header_bytes).cast() }
    }

    /// Returns `true` if the memory of `array` came from `numpy.from_dlpack`. Only DLPack reports
    /// the device of such memory, which may be pinned.
    #[inline]
    fn is_dlpack_import(&self, array: &ArrayFields) -> bool {
        let mut base = array.base;
        // SAFETY: each base is null or kept alive by `array`, and is used as its checked type.
        unsafe {
            while !base.is_null() && ffi::Py_TYPE(base).cast() == self.array_type.as_ptr() {
                base = self.get_fields::<ArrayFields>(base).base;
            }
            if base.is_null() || ffi::PyCapsule_CheckExact(base) == 0 {
                return false;
            }
            let name = ffi::PyCapsule_GetName(base);
            !name.is_null() && CStr::from_ptr(name).to_bytes().starts_with(b"numpy_dltensor")
        }
    }
}

/// A snapshot of a `numpy.ndarray`, not of a subclass, that is contiguous, aligned and in host byte
/// order.
pub(super) struct PlainArray<'a, 'py> {
    object: &'a Bound<'py, PyAny>,
    pub data: *mut c_void,
    pub shape: Dims,
    /// NumPy's `dtype.kind`.
    pub kind: u8,
    pub type_number: c_int,
    is_writable: bool,
}

impl<'a, 'py> PlainArray<'a, 'py> {
    /// Returns `None` for any other object, and until [`NumpyApi::get_or_load`] has been called.
    #[inline]
    pub fn from_object(object: &'a Bound<'py, PyAny>) -> Option<Self> {
        let api = API.get()?.as_ref()?;
        if object.get_type_ptr().cast() != api.array_type.as_ptr() {
            return None;
        }
        // SAFETY: `object` is an array of a known ABI, and no Python code runs during the reads.
        unsafe {
            let array = api.get_fields::<ArrayFields>(object.as_ptr());
            let descriptor = api.get_fields::<DescriptorFields>(array.descriptor);
            let is_plain = array.flags & (C_CONTIGUOUS | ALIGNED) == C_CONTIGUOUS | ALIGNED
                && matches!(descriptor.byte_order, b'=' | b'|')
                && !api.is_dlpack_import(array);
            let rank = array.rank as usize;
            let shape = if rank == 0 { &[] } else { slice::from_raw_parts(array.shape, rank) };
            is_plain.then(|| Self {
                object,
                data: array.data,
                shape: shape.iter().map(|&dim| dim as i64).collect(),
                kind: descriptor.kind,
                type_number: descriptor.type_number,
                is_writable: array.flags & WRITEABLE != 0,
            })
        }
    }

    /// Returns a tensor that shares the array's memory, or `None` if the dtype is not one of
    /// NumPy's own numeric dtypes.
    #[inline]
    pub fn to_tensor(&self, copy: CopyPolicy) -> Option<Result<Tensor>> {
        unsafe fn release_array(array: *mut c_void) {
            // SAFETY: the deleter owns one reference. After finalization, nothing is released.
            Python::try_attach(|_| unsafe { ffi::Py_DECREF(array.cast()) });
        }
        let &(_, dtype) = TYPE_NUMBERS.iter().find(|entry| entry.0 == self.type_number)?;
        let access = if self.is_writable { Access::Writable } else { Access::Protected };
        let reference = self.object.clone().into_ptr().cast();
        // SAFETY: the reference keeps the memory alive, and may be released on any thread.
        Some(unsafe {
            let owner = Owner::Foreign(AllocationDeleter::from_raw_parts(reference, release_array));
            Tensor::from_owner(&RawParts::new(self.data, dtype, &self.shape), access, owner, copy)
        })
    }
}
