//! The format-independent contents of a file: unread named tensors and metadata.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use dlferry_bridge::{
    ByteOrder, CopyPolicy, CopyReason, DType, DTypeKind, Dim, Error, Result, Value, ValueType,
    error, internal::Size,
};

use crate::{
    context::add_path_context,
    io::{DataFiles, Payload},
    tensor::stored::{is_same_value, make_fixed_type},
};

pub(crate) type Metadata = BTreeMap<String, String>;

/// A weight that is stored as contiguous, packed, little-endian elements in row-major order.
pub struct RawWeight {
    /// The element type.
    pub dtype: DType,
    /// The dimensions.
    pub shape: Vec<i64>,
    /// The unread bytes, exactly as many as `dtype` and `shape` require.
    pub payload: Payload,
}

/// A tensor that is read on request. Its errors name neither the tensor nor its file.
pub(crate) trait TensorSource: Send + Sync {
    /// Returns the dtype and shape without reading the values.
    fn value_type(&self) -> Result<ValueType>;
    fn read(&self, copy: CopyPolicy) -> Result<Value>;

    /// Returns the unread bytes if they are contiguous, little-endian elements in row-major order.
    fn get_raw_payload(&self) -> Result<Option<Payload>> {
        Ok(None)
    }
}

impl TensorSource for RawWeight {
    fn value_type(&self) -> Result<ValueType> {
        Ok(ValueType::fixed(self.dtype, &self.shape))
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        self.payload.to_tensor(self.dtype, &self.shape, ByteOrder::Little, copy).map(Into::into)
    }

    fn get_raw_payload(&self) -> Result<Option<Payload>> {
        Ok(Some(self.payload.clone()))
    }
}

/// One named tensor of a file.
#[derive(Clone)]
pub(crate) struct Item {
    pub name: String,
    pub source: Arc<dyn TensorSource>,
}

impl Item {
    pub fn new(name: impl Into<String>, source: impl TensorSource + 'static) -> Self {
        Self { name: name.into(), source: Arc::new(source) }
    }

    /// Prefixes `error` with the tensor's name and `file`, if they are present.
    pub fn add_context(&self, file: Option<&Path>, error: Error) -> Error {
        match &*self.name {
            "" => add_path_context(file, error),
            name => add_path_context(file, error.context(format_args!("tensor {name:?}"))),
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Contents {
    pub items: Vec<Item>,
    /// Tensors of other shards that have the name of one of `items`, each with its shard's name.
    pub duplicates: Vec<(String, Item)>,
    pub metadata: Metadata,
    /// True if the caller set the metadata, so that a format without metadata must reject the save.
    pub needs_metadata: bool,
    /// The files that the tensors are read from.
    pub files: DataFiles,
    /// The path of the opened file, for error messages.
    pub path: Option<PathBuf>,
    /// The dtype to which floating-point tensors are cast when they are read.
    pub float_dtype: Option<DType>,
    /// If present, `items` and `metadata` are only those of an index, and this function returns the
    /// contents of all its shards.
    pub open_shards: Option<Arc<dyn Fn() -> Result<Contents> + Send + Sync>>,
}

impl Contents {
    pub fn new(items: Vec<Item>, metadata: Metadata) -> Self {
        Self { items, metadata, ..Self::default() }
    }

    /// Returns the dtype to which a tensor of the `stored` dtype is cast, if any.
    fn get_cast_dtype(&self, stored: DType) -> Option<DType> {
        self.float_dtype.filter(|dtype| *dtype != stored && stored.kind() == DTypeKind::Float)
    }

    pub fn value_type(&self, item: &Item) -> Result<ValueType> {
        Ok(match self.get_stored_type(item)? {
            ValueType::Tensor(stored, dims) => {
                ValueType::Tensor(self.get_cast_dtype(stored).unwrap_or(stored), dims)
            }
            other => other,
        })
    }

    fn get_stored_type(&self, item: &Item) -> Result<ValueType> {
        item.source.value_type().map_err(|error| item.add_context(self.path.as_deref(), error))
    }

    pub fn read(&self, item: &Item, copy: CopyPolicy) -> Result<Value> {
        let read_and_cast = || {
            let value = item.source.read(copy)?;
            let Value::Tensor(tensor) = &value else { return Ok(value) };
            let Some(dtype) = self.get_cast_dtype(tensor.dtype()) else { return Ok(value) };
            copy.must_copy(Some(CopyReason::Cast))?;
            tensor.to_host()?.astype_checked(dtype).map(Value::Tensor)
        };
        read_and_cast().map_err(|error| item.add_context(self.path.as_deref(), error))
    }

    /// Reads `item` for a save, which requires host memory.
    pub fn read_to_host(&self, item: &Item) -> Result<Value> {
        let value = self.read(item, CopyPolicy::IfNeeded)?;
        let Value::Tensor(tensor) = value else { return Ok(value) };
        tensor.to_host().map(Value::Tensor).map_err(|error| item.add_context(None, error))
    }

    pub fn get_raw_weight(&self, item: &Item) -> Result<Option<RawWeight>> {
        let payload = item.source.get_raw_payload();
        let payload = payload.map_err(|error| item.add_context(self.path.as_deref(), error))?;
        let Some(payload) = payload else { return Ok(None) };
        let ValueType::Tensor(dtype, Some(dims)) = self.get_stored_type(item)? else {
            return Ok(None);
        };
        if self.get_cast_dtype(dtype).is_some() {
            return Ok(None);
        }
        let shape = Vec::from_iter(dims.iter().map(get_fixed_size));
        // `read` reports a length mismatch.
        let nbytes = Size::from_shape(&shape, dtype.bits()).ok().map(|size| size.nbytes);
        Ok((Some(payload.len()) == nbytes).then_some(RawWeight { dtype, shape, payload }))
    }

    /// Fails if a duplicate differs from the tensor of its name, since a save would lose it.
    pub fn check_duplicates(&self) -> Result<()> {
        if self.duplicates.is_empty() {
            return Ok(());
        }
        let items: BTreeMap<_, _> = self.items.iter().map(|item| (&item.name, item)).collect();
        for (shard, duplicate) in &self.duplicates {
            let read = |item| self.read(item, CopyPolicy::IfNeeded);
            if !is_same_value(&read(items[&duplicate.name])?, &read(duplicate)?)? {
                let error = error!(
                    InvalidArgument,
                    "shard {shard:?} has a second tensor of this name with different values, which \
                     a save would lose; to drop it, select the tensors by name"
                );
                return Err(duplicate.add_context(self.path.as_deref(), error));
            }
        }
        Ok(())
    }

    /// Returns the only tensor. Fails with an error that names `file` unless there is exactly one.
    pub fn get_only_item(&self, file: Option<&Path>) -> Result<&Item> {
        if let [item] = &self.items[..] {
            return Ok(item);
        }
        let count = self.items.len();
        let error = error!(InvalidArgument, "expected exactly one tensor, but there are {count}");
        Err(add_path_context(file, error))
    }
}

/// Returns the size of a fixed dimension, and otherwise -1, which no shape accepts.
pub(super) fn get_fixed_size(dim: &Dim) -> i64 {
    if let Dim::Fixed(size) = dim { *size } else { -1 }
}

impl TensorSource for Value {
    fn value_type(&self) -> Result<ValueType> {
        match self {
            Value::Strings(strings) => Ok(make_fixed_type(None, strings.shape())),
            _ => self.as_tensor().map(|tensor| ValueType::fixed(tensor.dtype(), tensor.shape())),
        }
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        match self {
            Value::Tensor(tensor) if copy == CopyPolicy::Always => {
                tensor.deep_copy().map(Into::into)
            }
            _ => Ok(self.clone()),
        }
    }
}
