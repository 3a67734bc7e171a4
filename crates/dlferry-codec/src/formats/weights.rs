//! The named tensors of a file, in any format.

use std::{collections::BTreeMap, fmt, hash::BuildHasher, path::Path, sync::Arc};

use bytes::Bytes;
use dlferry_bridge::{
    CopyPolicy, DType, DTypeKind, Dim, Error, Result, Tensor, Value, ValueType, bail, error,
};
use foldhash::fast::RandomState;
use hashbrown::{HashTable, hash_table::Entry};
use once_cell::race::OnceBox;

use super::{
    contents::{Contents, Item, Metadata, TensorSource},
    directory::find_checkpoint,
    dispatch::{get_codec, read_by_signature},
    pb::read_value_file,
    read_ahead::ReadAhead,
};
use crate::{
    Format, ReadOptions, SaveOptions, Saved,
    context::add_path_context,
    formats::sharded::index::TOTAL_PARAMETERS,
    io::{DataFiles, Payload, ReadMode, Target, check_overwrite},
    suggest::suggest_name,
};

/// The named tensors of a file in any [`Format`].
///
/// Each tensor is read on request into owned memory, unless [`CopyPolicy::Never`] maps it. The read
/// fails if the file was modified in place. Lookups in the order of [`names`](Self::names) are the
/// fastest, since the next tensors are then read in parallel.
///
/// ```
/// use dlferry::{CopyPolicy, Tensor, Weights};
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("weights.safetensors");
/// let weights = Weights::new([("mask", Tensor::from_vec(vec![1u8, 0], &[2])?)])?;
/// weights.with_metadata([("format", "pt")]).save(&path)?;
/// let loaded = Weights::open(&path)?;
/// assert_eq!(loaded.tensor("mask", CopyPolicy::Never)?.as_slice::<u8>()?, [1, 0]);
/// assert_eq!(loaded.metadata()["format"], "pt");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Weights {
    pub(crate) contents: Contents,
    /// The index in `contents` of each tensor, hashed by its name.
    indices: HashTable<usize>,
    hasher: RandomState,
    /// True if the caller has replaced the metadata, so that the shards' metadata does not apply.
    is_metadata_replaced: bool,
    cache: Arc<Cache>,
}

/// The state that is derived from `contents`, and is reset when they change.
#[derive(Default)]
struct Cache {
    /// The weights with every shard open, if `contents` has only what an index lists.
    complete: OnceBox<Weights>,
    read_ahead: ReadAhead,
}

impl Weights {
    /// Creates a collection of numeric or string `tensors`, to [`save`](Self::save) them.
    ///
    /// # Errors
    /// `Name` if two tensors have the same name.
    pub fn new(
        tensors: impl IntoIterator<Item = (impl Into<String>, impl Into<Value>)>,
    ) -> Result<Self> {
        let items = tensors.into_iter().map(|(name, value)| Item::new(name, value.into()));
        Self::from_contents(Contents::new(items.collect(), Metadata::new()))
    }

    /// Creates a collection of tensors that are computed on request, so that a save keeps only one
    /// in memory. `types` lists each name with its dtype and fixed shape, and `make` receives the
    /// name.
    ///
    /// # Errors
    /// `Shape` if a shape is not fixed, and `Name` if two tensors have the same name.
    ///
    /// # Examples
    /// ```
    /// use dlferry::{DType, Tensor, ValueType, Weights};
    ///
    /// # let directory = tempfile::tempdir()?;
    /// let types = ["a", "b"].map(|name| (name, ValueType::fixed(DType::INT8, &[1024])));
    /// let weights = Weights::lazy(types, |_| Ok(Tensor::zeros(DType::INT8, &[1024])?.into()))?;
    /// weights.save(directory.path().join("zeros.safetensors"))?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn lazy(
        types: impl IntoIterator<Item = (impl Into<String>, ValueType)>,
        make: impl Fn(&str) -> Result<Value> + Send + Sync + 'static,
    ) -> Result<Self> {
        let make = Arc::new(make);
        let mut items = Vec::new();
        for (name, value_type) in types {
            let name: String = name.into();
            let is_fixed = |dims: &[Dim]| dims.iter().all(|dim| matches!(dim, Dim::Fixed(_)));
            if !value_type.shape().is_some_and(is_fixed) {
                bail!(Shape, "tensor {name:?}: expected a fixed shape, got {value_type}");
            }
            let make = make.clone();
            items.push(Item::new(
                name.clone(),
                LazyTensor { value_type, make: move || make(&name) },
            ));
        }
        Self::from_contents(Contents::new(items, Metadata::new()))
    }

    /// Opens the file at `path`, or [the checkpoint in that directory](find_checkpoint). A file with
    /// an unknown extension is a PyTorch checkpoint, or else an ONNX model, whose tensors are its
    /// [weights](crate::Model::weights). An `.npy` file's tensor has an empty name. A shard is opened
    /// [on first use](Self::open_shards).
    ///
    /// # Errors
    /// `Io` if a file cannot be read, `ExternalData` for an invalid shard path, `WrongFormat` if
    /// the file has another format, `Malformed` or `Length` if it is corrupt, `Name` for a
    /// duplicate or missing name, and `Unsupported`, `DType` or `Limit` for contents that cannot be
    /// loaded. Also the errors of [`find_checkpoint`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, ReadOptions::new())
    }

    /// Opens a file like [`open`](Self::open), with `options`.
    ///
    /// # Errors
    /// The errors of [`open`](Self::open).
    pub fn open_with(path: impl AsRef<Path>, options: ReadOptions) -> Result<Self> {
        let path = find_checkpoint(path)?;
        let read = Format::of(&path).map_or(read_by_signature as _, |format| get_codec(format).0);
        Self::read_file(&path, &options, read)
    }

    /// Opens every shard of a sharded checkpoint, so that replacing or deleting its files has no
    /// effect on later reads. Otherwise a lookup opens only the shard of its tensor, and fails if
    /// that file has changed since the index was opened.
    ///
    /// [`names`](Self::names) and [`metadata`](Self::metadata) also open every shard. If that
    /// fails, they return only what the index lists.
    ///
    /// # Errors
    /// The errors of [`open`](Self::open), for a shard.
    pub fn open_shards(&self) -> Result<()> {
        self.get_complete().map(drop)
    }

    /// Returns these weights with every shard open.
    pub(crate) fn get_complete(&self) -> Result<&Self> {
        let Some(open_shards) = &self.contents.open_shards else { return Ok(self) };
        let complete = self.cache.complete.get_or_try_init(|| {
            let Contents { items, duplicates, metadata, .. } = open_shards()?;
            let mut contents =
                Contents { items, duplicates, open_shards: None, ..self.contents.clone() };
            if !self.is_metadata_replaced {
                contents.metadata = metadata;
            }
            Self::from_contents(contents).map(Box::new)
        });
        complete.map_err(|error| add_path_context(self.contents.path.as_deref(), error))
    }

    /// Opens a file of a model's inputs or outputs. Unlike [`open`](Self::open), this rejects a
    /// model, and reads an unknown extension as `.pb`. A `.pb` file may contain a sequence, an
    /// optional or a map: see [`ValueFile`](crate::ValueFile) for `declared`.
    ///
    /// # Errors
    /// The errors of [`open`](Self::open).
    pub fn open_values(path: impl AsRef<Path>, declared: &ValueType) -> Result<Self> {
        let weights = Self::open_values_in_mode(path.as_ref(), declared, ReadMode::Lazy)?;
        weights.open_shards().map(|()| weights)
    }

    pub(crate) fn open_values_in_mode(
        path: &Path,
        declared: &ValueType,
        mode: ReadMode,
    ) -> Result<Self> {
        let options = ReadOptions { mode, base_dir: None };
        match Format::detect(path) {
            Some(format) if !format.is_protobuf() => {
                Self::read_file(path, &options, get_codec(format).0)
            }
            _ => Self::read_file(path, &options, |file, files| {
                read_value_file(file, files, declared)
            }),
        }
    }

    /// Decodes the contents of a file in `format`. The tensors share the memory of `bytes`.
    ///
    /// # Errors
    /// The errors of [`open`](Self::open).
    pub fn from_bytes(
        bytes: impl Into<Bytes>,
        format: Format,
        options: ReadOptions,
    ) -> Result<Self> {
        let files = DataFiles::new(None, &options);
        let (read, _) = get_codec(format);
        let contents = read(Payload::from(bytes.into()), &files)?;
        Self::from_contents(Contents { files, ..contents })
    }

    fn read_file(
        path: &Path,
        options: &ReadOptions,
        read: impl Fn(Payload, &DataFiles) -> Result<Contents>,
    ) -> Result<Self> {
        DataFiles::open(path, options, |file, files| {
            let contents = read(file, files)?;
            Self::from_contents(Contents {
                files: files.clone(),
                path: Some(path.into()),
                ..contents
            })
        })
    }

    /// Indexes the tensors of `contents` by name. Fails if two have the same name.
    pub(crate) fn from_contents(contents: Contents) -> Result<Self> {
        let (items, hasher) = (&contents.items, RandomState::default());
        let hash_name = |index: &usize| hasher.hash_one(&items[*index].name);
        let mut indices = HashTable::with_capacity(items.len());
        for (index, Item { name, .. }) in items.iter().enumerate() {
            let has_name = |other: &usize| items[*other].name == *name;
            let Entry::Vacant(entry) = indices.entry(hash_name(&index), has_name, hash_name) else {
                bail!(Name, "several tensors are named {name:?}: expected unique names");
            };
            entry.insert(index);
        }
        Ok(Self { contents, indices, hasher, is_metadata_replaced: false, cache: Arc::default() })
    }

    /// Yields the tensor names in file order.
    pub fn names(&self) -> impl ExactSizeIterator<Item = &str> {
        self.get_complete().unwrap_or(self).contents.items.iter().map(|item| item.name.as_str())
    }

    /// Returns true if there is a tensor called `name`.
    pub fn contains(&self, name: &str) -> bool {
        self.find_index(name).is_some()
            || self.get_complete().is_ok_and(|complete| complete.find_index(name).is_some())
    }

    /// Returns the dtype and shape of the tensor `name` without reading its values.
    ///
    /// # Errors
    /// `Name` if there is no such tensor, `DType` or `Unsupported` if its type is not supported,
    /// and the errors of [`open`](Self::open) for the header of an `.npz` member.
    pub fn value_type(&self, name: &str) -> Result<ValueType> {
        self.contents.value_type(self.get_item(name)?)
    }

    /// Reads the numeric or string tensor `name`. An array in Fortran order is returned with
    /// strides.
    ///
    /// # Errors
    /// `Name` if there is no such tensor, and the errors of
    /// [`StoredTensor::to_value`](crate::StoredTensor::to_value).
    pub fn get(&self, name: &str, copy: CopyPolicy) -> Result<Value> {
        let (weights, index) = self.locate_item(name)?;
        weights.cache.read_ahead.read(&weights.contents, index, copy)
    }

    /// Reads the numeric tensor `name`.
    ///
    /// # Errors
    /// The errors of [`get`](Self::get), and `DType` for strings.
    pub fn tensor(&self, name: &str, copy: CopyPolicy) -> Result<Tensor> {
        let tensor = self.get(name, copy)?.into_tensor();
        tensor.or_else(|error| {
            Err(self.get_item(name)?.add_context(self.contents.path.as_deref(), error))
        })
    }

    /// Returns the string metadata of the file, which for a model is its `metadata_props`.
    /// Non-string entries of an index are returned as JSON text, and a sharded save restores them.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.get_complete().unwrap_or(self).contents.metadata
    }

    /// Replaces the metadata. A later save fails if its format cannot store metadata.
    #[must_use]
    pub fn with_metadata(
        mut self,
        metadata: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        let entries = metadata.into_iter().map(|(key, value)| (key.into(), value.into()));
        self.contents.metadata = entries.collect();
        self.contents.needs_metadata = !self.contents.metadata.is_empty();
        Self { is_metadata_replaced: true, cache: Arc::default(), ..self }
    }

    /// Casts each floating-point tensor from its stored dtype to `dtype` when it is read or saved,
    /// as [`Tensor::astype_checked`] does. A value that would overflow fails that read with
    /// `OutOfRange`. Other tensors are unchanged.
    ///
    /// # Errors
    /// `DType` if `dtype` is not a floating-point dtype.
    pub fn with_dtype(mut self, dtype: DType) -> Result<Self> {
        if dtype.kind() != DTypeKind::Float {
            bail!(DType, "`dtype` must be a floating-point dtype, such as bfloat16, got {dtype}");
        }
        self.contents.float_dtype = Some(dtype);
        Ok(Self { cache: Arc::default(), ..self })
    }

    /// Selects the tensors called `names`, in that order, without reading them. A proper subset
    /// omits the metadata entry `total_parameters`.
    ///
    /// # Errors
    /// `Name` for a repeated name, or for an unknown name, with the nearest match as a suggestion.
    pub fn select(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let complete = &self.get_complete()?.contents;
        let select_item = |name: &str| {
            self.get_item(name).cloned().map_err(|_| {
                let hint = suggest_name(name, self.names())
                    .map(|near| format!("; the nearest is {near:?}"));
                self.make_name_error(name, &hint.unwrap_or_default())
            })
        };
        let items =
            names.into_iter().map(|name| select_item(name.as_ref())).collect::<Result<_>>()?;
        let mut contents = Contents { items, duplicates: Vec::new(), ..complete.clone() };
        if contents.items.len() < complete.items.len() {
            contents.metadata.remove(TOTAL_PARAMETERS);
        }
        Self::from_contents(contents)
    }

    /// Saves the tensors in the [`Format`] of `path`, one at a time. The save is atomic: `path`
    /// always contains the old file or the new one. It may be the file that the tensors are read
    /// from.
    ///
    /// # Errors
    /// `Io` if the file cannot be written. `DType`, `Shape`, `Name`, `OutOfRange` or `Limit` if the
    /// format cannot store a tensor. `InvalidArgument` for an unknown extension, a data file in
    /// use, or a `.pb` or `.npy` file without exactly one tensor. Also the errors of
    /// [`get`](Self::get).
    pub fn save(&self, path: impl AsRef<Path>) -> Result<Saved> {
        self.save_with(path, SaveOptions::new())
    }

    /// Saves like [`save`](Self::save), with a shard size or the options for a `.pb` file.
    ///
    /// # Errors
    /// The errors of [`save`](Self::save), and `InvalidArgument` for an invalid shard size.
    pub fn save_with(&self, path: impl AsRef<Path>, options: SaveOptions) -> Result<Saved> {
        // The ONNX writer rejects an unknown extension with a list of the supported formats.
        self.save_as(path.as_ref(), Format::of(&path).unwrap_or(Format::Onnx), &options)
    }

    pub(crate) fn save_as(
        &self,
        path: &Path,
        format: Format,
        options: &SaveOptions,
    ) -> Result<Saved> {
        options.check_shard_size(path, format)?;
        let contents = &self.get_complete()?.contents;
        contents.check_duplicates()?;
        let target = Target::from_path(path)?.with_observer(&options.observer);
        check_overwrite(&target, &contents.files)?;
        let (_, write) = get_codec(format);
        write(contents, &target, options)
    }

    /// Returns the name of the only tensor. Fails unless there is exactly one.
    pub(crate) fn get_only_name(&self) -> Result<&str> {
        Ok(&self.get_complete()?.contents.get_only_item(self.contents.path.as_deref())?.name)
    }

    /// Sets the name of the only tensor to `name` if it is unnamed.
    pub(crate) fn with_default_name(self, name: &str) -> Result<Self> {
        let complete = &self.get_complete()?.contents;
        if !matches!(&complete.items[..], [only] if only.name.is_empty()) {
            return Ok(self);
        }
        let mut contents = complete.clone();
        contents.items[0].name = name.into();
        contents.duplicates.iter_mut().for_each(|(_, item)| item.name = name.into());
        Self::from_contents(contents)
    }

    pub(crate) fn get_item(&self, name: &str) -> Result<&Item> {
        self.locate_item(name).map(|(weights, index)| &weights.contents.items[index])
    }

    /// Returns the weights that contain the tensor `name`, and its index in them.
    fn locate_item(&self, name: &str) -> Result<(&Self, usize)> {
        let weights = self.cache.complete.get().unwrap_or(self);
        match weights.find_index(name) {
            Some(index) => Ok((weights, index)),
            // A shard may contain a tensor that the index does not list.
            None if weights.contents.open_shards.is_some() => {
                self.get_complete()?.locate_item(name)
            }
            None => Err(self.make_name_error(name, "")),
        }
    }

    fn find_index(&self, name: &str) -> Option<usize> {
        let has_name = |index: &usize| self.contents.items[*index].name == name;
        // A lookup in file order avoids the cache misses of the hash table.
        let next_index = self.cache.read_ahead.get_next_index();
        if next_index < self.contents.items.len() && has_name(&next_index) {
            return Some(next_index);
        }
        self.indices.find(self.hasher.hash_one(name), has_name).copied()
    }

    fn make_name_error(&self, name: &str, hint: &str) -> Error {
        let error = error!(Name, "there is no tensor named {name:?}{hint}");
        add_path_context(self.contents.path.as_deref(), error)
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights")
            .field("path", &self.contents.path)
            .field("len", &self.contents.items.len())
            .finish_non_exhaustive()
    }
}

struct LazyTensor<F> {
    value_type: ValueType,
    make: F,
}

impl<F: Fn() -> Result<Value> + Send + Sync> TensorSource for LazyTensor<F> {
    fn value_type(&self) -> Result<ValueType> {
        Ok(self.value_type.clone())
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        let value = (self.make)()?;
        // A header with the declared type may already have been written.
        if value.value_type()? != self.value_type {
            bail!(DType, "expected the declared type {}, got {value}", self.value_type);
        }
        value.read(copy)
    }
}
