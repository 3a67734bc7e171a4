//! An ONNX model with its files.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use dlferry_bridge::{Result, ValueInfo, error};
use foldhash::fast::RandomState;

use super::{save, tensor_container::TensorContainer};
use crate::{
    ReadOptions, SaveOptions, Saved, StoredTensor,
    context::add_path_context,
    formats::detect,
    io::{DataFiles, LARGE_PAYLOAD},
    proto::{
        ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto,
        find::{collect_metadata, to_str_lossy},
        nodes::iter_all_nodes,
        walk::{self, AnyTensor},
    },
};

/// An ONNX model with its external data. Opening reads the graph but not the weights, and a load
/// and save preserves everything, including unknown fields.
///
/// ```
/// use dlferry::{CopyPolicy, Model, SaveOptions, Tensor, proto::*};
///
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("model.onnx");
/// # let mut graph = GraphProto::default();
/// # let values = Tensor::from_vec(vec![1.0f32], &[1])?;
/// # graph.initializer.push(TensorProto::from_tensor("bias", &values, CopyPolicy::IfNeeded)?);
/// # Model::new(ModelProto::new(graph, 21)).save(&path, SaveOptions::new())?;
/// let mut model = Model::open(&path)?;
/// let mut bias = model.tensor("bias")?.to_tensor(CopyPolicy::IfNeeded)?;
/// bias.fill_zero()?;
/// model.replace("bias", &bias.into())?;
/// model.save(&path, SaveOptions::new())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Model {
    proto: ModelProto,
    pub(crate) files: DataFiles,
    path: Option<PathBuf>,
    /// True if the model may differ from its file.
    pub(crate) is_edited: bool,
}

impl Model {
    /// Wraps `proto`. The model has no directory, so external data cannot be read.
    pub fn new(proto: ModelProto) -> Self {
        Self { proto, files: DataFiles::default(), path: None, is_edited: false }
    }

    /// Reads the graph of the file at `path`. Weights are read on request, which fails if their
    /// file has been modified in place.
    ///
    /// # Errors
    /// `Io` if the file cannot be read, `WrongFormat` if it is not an ONNX model, `Malformed` if it
    /// is corrupt or truncated, and `Limit` if messages are nested too deeply or a stream exceeds
    /// 2 GiB.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path, ReadOptions::new())
    }

    /// Opens a model like [`open`](Self::open), with `options`.
    ///
    /// # Errors
    /// The errors of [`open`](Self::open).
    pub fn open_with(path: impl AsRef<Path>, options: ReadOptions) -> Result<Self> {
        let path = path.as_ref();
        let model =
            DataFiles::open(path, &options, |file, files| Self::decode(file.bytes(), files))?;
        Ok(Self { path: Some(path.into()), ..model })
    }

    /// Decodes a serialized model. Its tensors share the memory of `bytes`.
    ///
    /// # Errors
    /// `WrongFormat`, `Malformed` or `Limit`, as for [`open`](Self::open).
    pub fn from_bytes(bytes: impl Into<Bytes>, options: ReadOptions) -> Result<Self> {
        Self::decode(&bytes.into(), &DataFiles::new(None, &options))
    }

    pub(crate) fn decode(bytes: &Bytes, files: &DataFiles) -> Result<Self> {
        let mut proto = match detect::parse_message(bytes, "an ONNX model", detect::is_model) {
            Ok(proto) => proto,
            // A model with a field of the wrong wire type is still valid protobuf.
            Err(error) => detect::parse_model(bytes).ok_or(error)?,
        };
        proto.open_data_files(files);
        Ok(Self { proto, files: files.clone(), path: None, is_edited: false })
    }

    /// Returns the path that the model was opened from.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// Returns the model's message. A `raw_data` of 1 KiB or more points into a mapping of the
    /// file, so read it through [`resolve`](Self::resolve), which detects a modified file.
    pub fn proto(&self) -> &ModelProto {
        &self.proto
    }

    /// Returns the model's message for editing.
    pub fn proto_mut(&mut self) -> &mut ModelProto {
        self.is_edited = true;
        &mut self.proto
    }

    /// Returns the model's `metadata_props` as a map.
    pub fn metadata(&self) -> BTreeMap<String, String> {
        collect_metadata(&self.proto.metadata_props)
    }

    /// Returns the required inputs, which are the graph inputs without an initializer.
    pub fn inputs(&self) -> Vec<ValueInfo> {
        let Some(graph) = &self.proto.graph else { return Vec::new() };
        let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_deref());
        let defaults: HashSet<_> =
            graph.initializer.iter().chain(sparse).map(|tensor| &tensor.name).collect();
        graph
            .input
            .iter()
            .filter(|input| !defaults.contains(&input.name))
            .map(ValueInfoProto::to_info)
            .collect()
    }

    /// Returns the graph's outputs in order.
    pub fn outputs(&self) -> Vec<ValueInfo> {
        self.proto
            .graph
            .iter()
            .flat_map(|graph| &graph.output)
            .map(ValueInfoProto::to_info)
            .collect()
    }

    /// Yields every node that a run may execute, in pre-order: in the main graph, in functions, and
    /// in the subgraphs of both.
    pub fn nodes(&self) -> impl Iterator<Item = &NodeProto> {
        iter_all_nodes(&self.proto)
    }

    /// Returns the node of the main graph that outputs `value`: see [`GraphProto::producer`].
    ///
    /// [`GraphProto::producer`]: crate::proto::GraphProto::producer
    pub fn producer(&self, value: impl AsRef<[u8]>) -> Option<&NodeProto> {
        self.proto.graph.as_ref()?.producer(value)
    }

    /// Returns the initializers, and every other [tensor](Self::tensors) of 1 KiB or more, since
    /// some exporters store weights in Constant nodes. Initializers with the same name are listed
    /// once, and reading that entry fails if they differ.
    pub fn weights(&self) -> Vec<StoredTensor<'_>> {
        let mut weights: Vec<StoredTensor<'_>> = Vec::new();
        let tensors = self.tensors();
        let mut indices = HashMap::with_capacity_and_hasher(tensors.len(), RandomState::default());
        for stored in tensors.into_iter().rev() {
            if stored.is_initializer {
                let index = *indices.entry(stored.name.clone()).or_insert(weights.len());
                match weights.get_mut(index) {
                    Some(last) => last.duplicates.push(stored.message),
                    None => weights.push(stored),
                }
            // A tensor of unknown size is listed, so that reading it reports the error.
            } else if stored.nbytes().map_or(true, |len| len >= LARGE_PAYLOAD) {
                weights.push(stored);
            }
        }
        weights.reverse();
        weights
    }

    /// Returns every initializer and tensor attribute, including those of subgraphs and functions.
    pub fn tensors(&self) -> Vec<StoredTensor<'_>> {
        let mut tensors = Vec::new();
        walk::shared::visit_model(&self.proto, &mut |location, message| {
            let stored =
                StoredTensor::new(location.get_name(message), message, &self.files, self.path());
            tensors.push(StoredTensor { is_initializer: location.is_initializer(), ..stored });
        });
        tensors
    }

    /// Returns the tensor [`name`](StoredTensor::name). Each lookup traverses the model, so use
    /// [`tensors`](Self::tensors) to visit many.
    ///
    /// # Errors
    /// `Name` if `name` is unknown or ambiguous, and `InvalidArgument` if several initializers have
    /// that name and differ.
    pub fn tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        let stored = self.find_tensor(name)?;
        stored.check_duplicates()?;
        Ok(StoredTensor { duplicates: Vec::new(), ..stored })
    }

    /// Wraps a dense tensor of this model, so that its external data can be read.
    pub fn resolve<'a>(&'a self, tensor: &'a TensorProto) -> StoredTensor<'a> {
        StoredTensor::new(
            to_str_lossy(&tensor.name),
            AnyTensor::Dense(tensor),
            &self.files,
            self.path(),
        )
    }

    /// Wraps a sparse tensor of this model, so that its external data can be read.
    pub fn resolve_sparse<'a>(&'a self, sparse: &'a SparseTensorProto) -> StoredTensor<'a> {
        let name = sparse.values.as_ref().map_or("".into(), |values| to_str_lossy(&values.name));
        StoredTensor::new(name, AnyTensor::Sparse(sparse), &self.files, self.path())
    }

    /// Writes the model, and a data file beside it if it needs one. The save is atomic: `path`
    /// always contains the old model or the new one. It may be the model's own file.
    ///
    /// The data file is `NAME.data`, unless another model in the directory references that name.
    ///
    /// # Errors
    /// `Io` if a file cannot be read or written, `ExternalData` for an invalid data reference,
    /// `Limit` if the message would exceed 2 GiB, and `InvalidArgument` if `path` has the extension
    /// of another [`Format`](crate::Format), is a data file in use, or conflicts with `options`.
    /// Also `InvalidArgument` if initializers of one name differ and their storage would change.
    pub fn save(&self, path: impl AsRef<Path>, options: SaveOptions) -> Result<Saved> {
        let saved = save::save_message(self.proto.clone(), &self.files, path.as_ref(), &options)?;
        Ok(Saved { tensors: self.count_tensors(), ..saved })
    }

    /// Serializes the model with its external data inlined.
    ///
    /// # Errors
    /// `Limit` if the result would exceed 2 GiB, `Io` or `ExternalData` if a tensor cannot be read,
    /// `InvalidArgument` if initializers of one name differ and one is external, and `OutOfMemory`.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        save::encode_inline(self.proto.clone(), &self.files)?.into_vec()
    }

    pub(super) fn count_tensors(&self) -> usize {
        let mut count = 0;
        walk::shared::visit_model(&self.proto, &mut |_, _| count += 1);
        count
    }

    /// Returns the last tensor named `name`, with earlier initializers as its unchecked duplicates.
    pub(super) fn find_tensor(&self, name: &str) -> Result<StoredTensor<'_>> {
        let mut matches = self.tensors();
        matches.retain(|tensor| tensor.name() == name);
        let Some(last) = matches.pop() else {
            return Err(add_path_context(
                self.path(),
                error!(Name, "there is no tensor named {name:?}"),
            ));
        };
        if !matches.iter().all(|earlier| earlier.is_initializer && last.is_initializer) {
            return Err(add_path_context(
                self.path(),
                error!(
                    Name,
                    "several tensors are named {name:?}: expected 1, found {}",
                    matches.len() + 1
                ),
            ));
        }
        Ok(StoredTensor {
            duplicates: matches.iter().map(|earlier| earlier.message).collect(),
            ..last
        })
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("path", &self.path).finish_non_exhaustive()
    }
}
