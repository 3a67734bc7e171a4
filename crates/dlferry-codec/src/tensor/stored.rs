//! A tensor of a file, whose values have not been read.

use std::{borrow::Cow, fmt, path::Path};

use dlferry_bridge::{
    CopyPolicy, DType, Dim, Error, Result, Tensor, Value, ValueType, bail, internal::Size,
};

use super::sparse;
use crate::{
    Storage,
    context::add_path_context,
    io::{DataFiles, Payload},
    proto::{
        TensorProto, data_type,
        walk::{AnyTensor, AnyTensorRef},
    },
};

/// A tensor in a model or a file. Only the `to_` methods read its values.
#[derive(Clone)]
pub struct StoredTensor<'a> {
    pub(crate) name: Cow<'a, str>,
    pub(crate) message: AnyTensorRef<'a>,
    /// Earlier initializers with the same name, which must equal `message`.
    pub(crate) duplicates: Vec<AnyTensorRef<'a>>,
    pub(crate) is_initializer: bool,
    pub(crate) files: &'a DataFiles,
    pub(crate) file: Option<&'a Path>,
}

impl<'a> StoredTensor<'a> {
    pub(crate) fn new(
        name: Cow<'a, str>,
        message: AnyTensorRef<'a>,
        files: &'a DataFiles,
        file: Option<&'a Path>,
    ) -> Self {
        Self { name, message, duplicates: Vec::new(), is_initializer: false, files, file }
    }

    /// Returns the tensor's qualified name.
    ///
    /// In the main graph, that is an initializer's name or a Constant node's output. Any other
    /// attribute is `output@attribute`, after its node's first output. In a subgraph the prefix is
    /// that name and a slash (`y@then_branch/w`), and in a function it is `domain.name/`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns true for an initializer of any graph, and false for an attribute.
    pub fn is_initializer(&self) -> bool {
        self.is_initializer
    }

    /// Returns the tensor's message, or the `values` message of a sparse tensor.
    pub fn proto(&self) -> Option<&'a TensorProto> {
        self.message.proto()
    }

    /// Returns the dtype, or `None` for strings.
    ///
    /// # Errors
    /// `DType` if the stored `data_type` is unknown.
    pub fn dtype(&self) -> Result<Option<DType>> {
        self.message.dtype().map_err(|error| self.add_context(error))
    }

    /// Returns the stored shape, which is not validated.
    pub fn shape(&self) -> &'a [i64] {
        self.message.shape()
    }

    /// Returns how the values are stored.
    pub fn storage(&self) -> Storage {
        match self.message {
            AnyTensor::Dense(tensor) => tensor.storage(),
            AnyTensor::Sparse(_) => Storage::Sparse,
        }
    }

    /// Returns the size of the decoded values in bytes.
    ///
    /// # Errors
    /// `DType` if the stored `data_type` is unknown, and `Shape` or `Limit` for an invalid shape.
    pub fn nbytes(&self) -> Result<usize> {
        let nbytes = match self.dtype()? {
            Some(dtype) => Size::from_shape(self.shape(), dtype.bits()).map(|size| size.nbytes),
            None => self.proto().map_or(Ok(0), TensorProto::get_decoded_size),
        };
        nbytes.map_err(|error| self.add_context(error))
    }

    /// Reads the numbers or strings. Numbers from a file are owned and writable, unless
    /// [`CopyPolicy::Never`] maps them. Numbers in memory are shared if their byte order and
    /// alignment allow. A sparse tensor is converted to a dense one.
    ///
    /// # Errors
    /// The errors of [`TensorProto::to_value`], `Io` if the file is missing or was modified in
    /// place, and `InvalidArgument` if this entry of [`Model::weights`](crate::Model::weights)
    /// represents several initializers that differ.
    pub fn to_value(&self, copy: CopyPolicy) -> Result<Value> {
        self.read_value(copy).map_err(|error| self.add_context(error))
    }

    /// Reads the value, with errors that name neither the tensor nor its file.
    pub(crate) fn read_value(&self, copy: CopyPolicy) -> Result<Value> {
        self.compare_duplicates()?;
        self.message.read(self.files, copy)
    }

    /// Fails if an initializer with the same name differs. ONNX Runtime may use either one.
    pub(crate) fn check_duplicates(&self) -> Result<()> {
        self.compare_duplicates().map_err(|error| self.add_context(error))
    }

    /// Checks the duplicates, with errors that name neither the tensor nor its file.
    fn compare_duplicates(&self) -> Result<()> {
        let read = |message: AnyTensorRef<'_>| message.read(self.files, CopyPolicy::IfNeeded);
        for &duplicate in &self.duplicates {
            if !is_same_value(&read(self.message)?, &read(duplicate)?)? {
                let get_name = |message: AnyTensorRef<'a>| message.proto().map(|proto| &proto.name);
                if get_name(duplicate) != get_name(self.message) {
                    bail!(
                        InvalidArgument,
                        "several tensors match, since their names are not UTF-8: expected exactly one match"
                    );
                }
                bail!(
                    InvalidArgument,
                    "the graph has a second tensor of this name with different values, and ONNX \
                     Runtime may use either; remove or rename one of these initializers"
                );
            }
        }
        Ok(())
    }

    /// Reads a numeric tensor like [`to_value`](Self::to_value).
    ///
    /// # Errors
    /// The errors of [`to_value`](Self::to_value), and `DType` for strings.
    pub fn to_tensor(&self, copy: CopyPolicy) -> Result<Tensor> {
        self.to_value(copy)?.into_tensor().map_err(|error| self.add_context(error))
    }

    pub(crate) fn add_context(&self, error: Error) -> Error {
        let error = match self.name() {
            "" => error.context("unnamed tensor"),
            name => error.context(format_args!("tensor {name:?}")),
        };
        add_path_context(self.file, error)
    }
}

/// Returns true if two contiguous tensors have the same type and bit-identical elements.
pub(crate) fn is_same_value(first: &Value, second: &Value) -> Result<bool> {
    Ok(match (first, second) {
        (Value::Tensor(a), Value::Tensor(b)) => {
            (a.dtype(), a.shape(), a.as_bytes()?) == (b.dtype(), b.shape(), b.as_bytes()?)
        }
        (Value::Strings(a), Value::Strings(b)) => a.shape() == b.shape() && a.iter().eq(b.iter()),
        _ => false,
    })
}

/// Returns the type of a tensor of `dtype`, or of a string tensor if `dtype` is `None`.
pub(crate) fn make_fixed_type(dtype: Option<DType>, shape: &[i64]) -> ValueType {
    match dtype {
        Some(dtype) => ValueType::fixed(dtype, shape),
        None => ValueType::Strings(Some(shape.iter().copied().map(Dim::Fixed).collect())),
    }
}

/// The errors of these methods name neither the tensor nor its file.
impl<'a> AnyTensorRef<'a> {
    pub fn proto(self) -> Option<&'a TensorProto> {
        match self {
            AnyTensor::Dense(tensor) => Some(tensor),
            AnyTensor::Sparse(sparse) => sparse.values.as_deref(),
        }
    }

    pub fn dtype(self) -> Result<Option<DType>> {
        match self.proto().and_then(|proto| proto.data_type).unwrap_or(0) {
            data_type::STRING => Ok(None),
            code => DType::from_onnx(code).map(Some),
        }
    }

    pub fn get_value_type(self) -> Result<ValueType> {
        Ok(make_fixed_type(self.dtype()?, self.shape()))
    }

    pub fn shape(self) -> &'a [i64] {
        match self {
            AnyTensor::Dense(tensor) => &tensor.dims,
            AnyTensor::Sparse(sparse) => &sparse.dims,
        }
    }

    pub fn get_raw_payload(self, files: &DataFiles) -> Result<Option<Payload>> {
        match self {
            AnyTensor::Dense(tensor) if tensor.segment.is_none() => tensor.get_payload(files),
            _ => Ok(None),
        }
    }

    pub fn read(self, files: &DataFiles, copy: CopyPolicy) -> Result<Value> {
        match self {
            AnyTensor::Dense(tensor) => tensor.read(files, copy),
            AnyTensor::Sparse(stored) => sparse::to_dense(stored, files, copy),
        }
    }
}

impl fmt::Debug for StoredTensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredTensor")
            .field("name", &self.name)
            .field("shape", &self.shape())
            .field("storage", &self.storage())
            .finish_non_exhaustive()
    }
}
