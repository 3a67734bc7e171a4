//! Locates and decodes the values of a `TensorProto`.

use bytes::Bytes;
use dlferry_bridge::{
    ByteOrder, CopyPolicy, DType, Result, StringTensor, Tensor, Value, bail, internal::Size,
};

use super::typed;
use crate::{
    Storage,
    io::{DataFiles, LARGE_PAYLOAD, Payload},
    proto::{StringStringEntryProto, TensorProto, data_location, data_type, find::to_str_lossy},
};

impl TensorProto {
    /// Decodes the numbers or strings of this message. `raw_data` in memory is shared if its byte
    /// order and alignment allow.
    ///
    /// # Errors
    /// `DType`, `Shape`, `Length`, `OutOfRange` or `Malformed` for an invalid message, `Limit` or
    /// `OutOfMemory` for an oversized one, `Unsupported` for a segment, and `CopyRequired` if
    /// `copy` forbids a necessary copy. External data is an `ExternalData` error: read it through a
    /// [`StoredTensor`](crate::StoredTensor).
    pub fn to_value(&self, copy: CopyPolicy) -> Result<Value> {
        self.read(&DataFiles::default(), copy).map_err(|error| error.context(self.format_label()))
    }

    /// Decodes a numeric tensor like [`to_value`](Self::to_value).
    ///
    /// # Errors
    /// The errors of [`to_value`](Self::to_value), and `DType` for strings.
    pub fn to_tensor(&self, copy: CopyPolicy) -> Result<Tensor> {
        self.to_value(copy)?.into_tensor().map_err(|error| error.context(self.format_label()))
    }

    /// Formats this tensor's name for an error message.
    pub(crate) fn format_label(&self) -> String {
        match to_str_lossy(&self.name) {
            name if name.is_empty() => "unnamed tensor".into(),
            name => format!("tensor {name:?}"),
        }
    }

    pub(crate) fn dtype(&self) -> Result<DType> {
        DType::from_onnx(self.data_type.unwrap_or(0))
    }

    /// Returns true if the values are stored in a data file.
    pub fn is_external(&self) -> bool {
        self.data_location == Some(data_location::EXTERNAL)
    }

    /// Marks the tensor as external, with `entries` as its reference.
    pub(crate) fn set_external_data(&mut self, entries: Vec<StringStringEntryProto>) {
        self.external_data = entries;
        self.data_location = Some(data_location::EXTERNAL);
    }

    /// Removes the tensor's reference to external data.
    pub(crate) fn clear_external_data(&mut self) {
        self.external_data.clear();
        self.data_location = None;
    }

    /// Replaces the external reference by a `raw_data` that is a handle, or a copy if it is small.
    pub(crate) fn inline_external_data(&mut self, files: &DataFiles) -> Result<()> {
        let payload = files.get_payload(self)?;
        let is_small = payload.len() < LARGE_PAYLOAD;
        self.raw_data = Some(if is_small { payload.read()? } else { payload.bytes().clone() });
        self.clear_external_data();
        Ok(())
    }

    /// Returns how the values are stored. If several fields are set, onnx and ONNX Runtime both use
    /// this order of precedence.
    pub(crate) fn storage(&self) -> Storage {
        if self.is_external() {
            Storage::External
        } else if self.raw_data.as_ref().is_some_and(|raw| !raw.is_empty()) {
            Storage::Raw
        } else if self.iter_typed_fields().next().is_some() {
            Storage::Typed
        } else {
            Storage::Raw
        }
    }

    /// Returns the size of the decoded values in bytes.
    pub(crate) fn get_decoded_size(&self) -> Result<usize> {
        if self.data_type == Some(data_type::STRING) {
            return Ok(self.string_data.iter().map(Bytes::len).sum());
        }
        Ok(Size::from_shape(&self.dims, self.dtype()?.bits())?.nbytes)
    }

    /// Yields the names of the non-empty typed fields.
    pub(super) fn iter_typed_fields(&self) -> impl Iterator<Item = &'static str> {
        [
            ("float_data", self.float_data.is_empty()),
            ("int32_data", self.int32_data.is_empty()),
            ("string_data", self.string_data.is_empty()),
            ("int64_data", self.int64_data.is_empty()),
            ("double_data", self.double_data.is_empty()),
            ("uint64_data", self.uint64_data.is_empty()),
        ]
        .into_iter()
        .filter(|(_, is_empty)| !is_empty)
        .map(|(name, _)| name)
    }

    fn read_strings(&self) -> Result<StringTensor> {
        let invalid_field = match self.storage() {
            Storage::External => Some("external_data"),
            Storage::Typed if self.string_data.is_empty() => self.iter_typed_fields().next(),
            Storage::Raw if self.raw_data.as_ref().is_some_and(|raw| !raw.is_empty()) => {
                Some("raw_data")
            }
            _ => None,
        };
        if let Some(field) = invalid_field {
            bail!(Malformed, "strings must be stored in string_data, not in {field}");
        }
        StringTensor::new(&self.string_data, &self.dims)
    }

    /// Decodes the values, with errors that do not name the tensor.
    pub(crate) fn read(&self, files: &DataFiles, copy: CopyPolicy) -> Result<Value> {
        if self.segment.is_some() {
            bail!(
                Unsupported,
                "the message is one segment of a larger tensor, and segments are not supported"
            );
        }
        files.check_owner_unchanged()?;
        if self.data_type == Some(data_type::STRING) {
            return self.read_strings().map(Into::into);
        }
        let dtype = self.dtype()?;
        let tensor = match self.get_payload(files)? {
            Some(payload) => {
                let copy = files.get_inline_policy(payload.len(), copy);
                payload.to_tensor(dtype, &self.dims, ByteOrder::Little, copy)
            }
            None => typed::decode_field(self, dtype, files, copy),
        };
        tensor.map(Into::into)
    }

    /// Returns the unread bytes of the values, or `None` if they are in a typed field.
    pub(crate) fn get_payload(&self, files: &DataFiles) -> Result<Option<Payload>> {
        match self.storage() {
            Storage::External => files.get_payload(self).map(Some),
            Storage::Raw => Ok(Some(self.raw_data.clone().unwrap_or_default().into())),
            _ => Ok(None),
        }
    }

    /// Fails if a file that contains the values has been modified since it was opened.
    pub(crate) fn check_unchanged(&self, files: &DataFiles) -> Result<()> {
        // A missing data file is reported only when the tensor is read.
        if let Ok(Some(payload)) = self.get_payload(files) {
            return payload.check_unchanged();
        }
        let fields = [
            self.float_data.get_closed_runs(),
            self.int32_data.get_closed_runs(),
            self.int64_data.get_closed_runs(),
            self.double_data.get_closed_runs(),
            self.uint64_data.get_closed_runs(),
        ];
        let mut runs = fields.into_iter().flatten();
        runs.try_for_each(|run| Payload::from(run.clone()).check_unchanged())
    }
}
