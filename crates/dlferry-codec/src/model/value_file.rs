//! A `.pb` file that contains one ONNX value.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use bytes::Bytes;
use dlferry_bridge::{CopyPolicy, ErrorKind, Result, Tensor, Value, ValueType, error};

use super::{containers, save, tensor_container::TensorContainer};
use crate::{
    ReadOptions, SaveOptions, Saved, StoredTensor,
    context::add_path_context,
    formats::detect,
    io::DataFiles,
    proto::{
        MapProto, OptionalProto, SequenceProto, StringStringEntryProto, TensorProto, Text,
        find::to_str_lossy, walk::AnyTensor,
    },
    wire::{Encoder, Fields, Framing},
};

/// Decodes a serialized numeric `TensorProto`, and shares the memory of `message` if possible.
///
/// # Errors
/// `WrongFormat` or `Malformed` if `message` is not a tensor, and the errors of
/// [`TensorProto::to_tensor`].
pub fn decode_tensor(message: impl Into<Bytes>, copy: CopyPolicy) -> Result<Tensor> {
    ValueFile::from_bytes(message, &ValueType::Unknown, ReadOptions::new())?
        .tensor()?
        .to_tensor(copy)
}

/// Serializes `tensor` as a `TensorProto`. An empty `name` is omitted.
///
/// # Errors
/// `DType` if ONNX has no equivalent of the dtype, `Device` if the memory is not readable from the
/// host, and `Limit` if the message would exceed 2 GiB.
pub fn encode_tensor(tensor: &Tensor, name: &str) -> Result<Vec<u8>> {
    ValueFile::new(name, &tensor.clone().into(), &ValueType::Unknown)?.to_bytes()
}

/// One stored value, as in a `.pb` file: a tensor of numbers or strings, a sequence, an optional
/// or a map.
///
/// The file does not record which. Pass the type that the model declares, or [`ValueType::Unknown`]
/// to try a tensor and then a sequence.
#[derive(Clone)]
pub struct ValueFile {
    message: Message,
    files: DataFiles,
    path: Option<PathBuf>,
}

#[derive(Clone)]
enum Message {
    Tensor(TensorProto),
    Sequence(SequenceProto),
    Optional(OptionalProto),
    Map(MapProto),
}

/// Evaluates `$body` with `$inner` bound to the message of any variant.
macro_rules! with_message {
    ($message:expr, |$inner:ident| $body:expr) => {
        match $message {
            Message::Tensor($inner) => $body,
            Message::Sequence($inner) => $body,
            Message::Optional($inner) => $body,
            Message::Map($inner) => $body,
        }
    };
}

impl ValueFile {
    /// Wraps `value` and shares its tensors. `declared` marks a present value as an optional, and
    /// supplies the element type of an empty container. An empty `name` is omitted.
    ///
    /// # Errors
    /// `DType` if ONNX cannot store `value`, such as a sequence of mixed kinds, and `Device` if its
    /// memory is not readable from the host.
    pub fn new(name: &str, value: &Value, declared: &ValueType) -> Result<Self> {
        let inner = containers::get_item_type(declared);
        let mut message = match (value, declared) {
            (Value::None, _) | (_, ValueType::Optional(_)) => {
                Message::Optional(OptionalProto::from_value(value, inner)?)
            }
            (Value::Sequence(items), _) => {
                Message::Sequence(SequenceProto::from_items(items, inner)?)
            }
            (Value::Map(entries), _) => Message::Map(MapProto::from_entries(entries, declared)?),
            _ => Message::Tensor(TensorProto::from_value(name, value, CopyPolicy::IfNeeded)?),
        };
        let name = if name.is_empty() { None } else { Some(Text::from(name)) };
        with_message!(&mut message, |message| message.name = name);
        Ok(Self { message, files: DataFiles::default(), path: None })
    }

    /// Opens the file at `path`. Its tensors are read on request.
    ///
    /// # Errors
    /// `Io` if the file cannot be read, and the errors of [`from_bytes`](Self::from_bytes).
    pub fn open(
        path: impl AsRef<Path>,
        declared: &ValueType,
        options: ReadOptions,
    ) -> Result<Self> {
        let path = path.as_ref();
        let file = DataFiles::open(path, &options, |file, files| {
            Self::decode(file.bytes(), declared, files)
        })?;
        Ok(Self { path: Some(path.into()), ..file })
    }

    /// Decodes a serialized message. Its tensors share the memory of `bytes`.
    ///
    /// # Errors
    /// `WrongFormat` if `bytes` have another format, `Malformed` if they are corrupt or truncated,
    /// and `Limit` if messages are nested too deeply.
    pub fn from_bytes(
        bytes: impl Into<Bytes>,
        declared: &ValueType,
        options: ReadOptions,
    ) -> Result<Self> {
        Self::decode(&bytes.into(), declared, &DataFiles::new(None, &options))
    }

    pub(crate) fn decode(bytes: &Bytes, declared: &ValueType, files: &DataFiles) -> Result<Self> {
        let mut message = parse_value(bytes, declared)?;
        with_message!(&mut message, |message| message.open_data_files(files));
        Ok(Self { message, files: files.clone(), path: None })
    }

    /// Records the `files` that the value was read from, so that a save does not replace them.
    pub(crate) fn with_input_files(self, files: &DataFiles) -> Self {
        Self { files: files.clone(), ..self }
    }

    /// Returns the tensor's `metadata_props`. Fails for a container, which has no metadata.
    pub(crate) fn metadata_mut(&mut self) -> Result<&mut Vec<StringStringEntryProto>> {
        match &mut self.message {
            Message::Tensor(tensor) => Ok(&mut tensor.metadata_props),
            _ => Err(add_path_context(
                self.path.as_deref(),
                error!(InvalidArgument, "only a tensor can have metadata, got a container"),
            )),
        }
    }

    /// Returns the stored name, which may be empty.
    pub fn name(&self) -> String {
        with_message!(&self.message, |message| to_str_lossy(&message.name).into_owned())
    }

    /// Returns the tensor without decoding its values.
    ///
    /// # Errors
    /// `WrongFormat` if the value is a container.
    pub fn tensor(&self) -> Result<StoredTensor<'_>> {
        let file = self.path.as_deref();
        let actual = match &self.message {
            Message::Tensor(tensor) => {
                let name = to_str_lossy(&tensor.name);
                return Ok(StoredTensor::new(name, AnyTensor::Dense(tensor), &self.files, file));
            }
            Message::Sequence(_) => "a sequence",
            Message::Optional(_) => "an optional",
            Message::Map(_) => "a map",
        };
        Err(add_path_context(file, error!(WrongFormat, "the value is {actual}, not a tensor")))
    }

    /// Reads the value. Its tensors share a file only under [`CopyPolicy::Never`].
    ///
    /// # Errors
    /// The errors of [`StoredTensor::to_value`], and `Malformed` or `Length` for an invalid
    /// container.
    pub fn to_value(&self, copy: CopyPolicy) -> Result<Value> {
        match self.tensor() {
            Ok(stored) => stored.to_value(copy),
            Err(_) => {
                self.read_value(copy).map_err(|error| add_path_context(self.path.as_deref(), error))
            }
        }
    }

    /// Reads the value, with errors that name neither the value nor its file.
    pub(crate) fn read_value(&self, copy: CopyPolicy) -> Result<Value> {
        match &self.message {
            Message::Tensor(tensor) => tensor.read(&self.files, copy),
            Message::Sequence(sequence) => sequence.read(&self.files, copy).map(Value::Sequence),
            Message::Optional(optional) => optional.read(&self.files, copy),
            Message::Map(map) => map.read(&self.files, copy),
        }
    }

    /// Writes the file atomically, as [`Model::save`](crate::Model::save) does.
    ///
    /// # Errors
    /// The errors of [`Model::save`](crate::Model::save).
    pub fn save(&self, path: impl AsRef<Path>, options: SaveOptions) -> Result<Saved> {
        let path = path.as_ref();
        let message = self.message.clone();
        with_message!(message, |message| save::save_message(message, &self.files, path, &options))
    }

    /// Serializes the message with its external data inlined.
    ///
    /// # Errors
    /// The errors of [`Model::to_bytes`](crate::Model::to_bytes).
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.encode_message()?.into_vec()
    }

    /// Serializes the message as chunks that share the large payloads instead of copying them, for
    /// writing to a socket or to the caller's buffer.
    ///
    /// # Errors
    /// The errors of [`to_bytes`](Self::to_bytes).
    pub fn to_chunks(&self) -> Result<Vec<Bytes>> {
        self.encode_message()?.iter_chunks().map(|chunk| chunk.read()).collect()
    }

    fn encode_message(&self) -> Result<Encoder> {
        with_message!(self.message.clone(), |message| save::encode_inline(message, &self.files))
    }
}

impl From<TensorProto> for ValueFile {
    fn from(tensor: TensorProto) -> Self {
        Self { message: Message::Tensor(tensor), files: DataFiles::default(), path: None }
    }
}

impl fmt::Debug for ValueFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ValueFile")
            .field("name", &self.name())
            .field("path", &self.path)
            .finish_non_exhaustive()
    }
}

fn parse_value(bytes: &Bytes, declared: &ValueType) -> Result<Message> {
    fn parse_container<M: Framing>(bytes: &Bytes, expected: &str) -> Result<M> {
        detect::parse_message(bytes, expected, |message: &M| {
            !bytes.is_empty() && !is_misparsed_tensor(bytes, message)
        })
    }
    match declared {
        ValueType::Sequence(_) => parse_container(bytes, "an ONNX sequence").map(Message::Sequence),
        ValueType::Optional(_) => parse_container(bytes, "an ONNX optional").map(Message::Optional),
        ValueType::Map(..) => parse_container(bytes, "an ONNX map").map(Message::Map),
        _ => {
            // Some bytes decode both as a tensor and as a sequence.
            let tensor = detect::parse_message(bytes, "an ONNX tensor", detect::is_tensor);
            if tensor.as_ref().is_ok_and(is_unambiguous_tensor) {
                return tensor.map(Message::Tensor);
            }
            match SequenceProto::parse(bytes) {
                Ok(sequence) if sequence.is_plausible() => Ok(Message::Sequence(sequence)),
                _ => tensor.map(Message::Tensor),
            }
        }
    }
}

/// Returns true if `bytes`, which decoded as `container`, are actually a tensor. Containers lack
/// the field numbers of a tensor's name and payload, so those decode as unknown fields.
fn is_misparsed_tensor(bytes: &Bytes, container: &impl Fields) -> bool {
    container.has_unknown_fields()
        && TensorProto::parse(bytes).is_ok_and(|tensor| is_unambiguous_tensor(&tensor))
}

/// Returns true if `tensor` has a field that no container has, or as many values as its shape
/// requires.
fn is_unambiguous_tensor(tensor: &TensorProto) -> bool {
    let has_valid_values = || match tensor.read(&DataFiles::default(), CopyPolicy::Never) {
        Ok(_) => true,
        Err(error) => matches!(error.kind(), ErrorKind::CopyRequired(_)),
    };
    tensor.name.is_some() || tensor.raw_data.is_some() || tensor.is_external() || has_valid_values()
}
