//! safetensors files: an 8-byte length, a JSON header of that length, and then the data.
//!
//! The `safetensors` crate defines the header's entries. Its parser buffers the whole header as a
//! tree, which takes longer than reading small tensors, and its writer needs every tensor at once.

use std::{
    cmp::Reverse,
    fmt::{self, Display},
    path::Path,
};

use ::safetensors::{Dtype, tensor::TensorInfo};
use dlferry_bridge::{
    ByteOrder, CopyPolicy, DType, Result, Value, ValueType, bail, error, internal::Size,
};
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Map, json};

use super::{
    contents::{Contents, Item, Metadata, TensorSource, get_fixed_size},
    detect,
};
use crate::{
    SaveOptions, Saved,
    io::{DataFiles, Payload, StagedFile, Target, encode_payload},
};

/// The header size limit of other safetensors readers.
const MAX_HEADER: usize = 100_000_000;
const METADATA_KEY: &str = "__metadata__";

/// Float6 is omitted, since the format does not specify its bit packing.
const DTYPES: [(Dtype, DType); 20] = [
    (Dtype::BOOL, DType::BOOL),
    (Dtype::F4, DType::FLOAT4_E2M1FN),
    (Dtype::U8, DType::UINT8),
    (Dtype::I8, DType::INT8),
    (Dtype::F8_E5M2, DType::FLOAT8_E5M2),
    (Dtype::F8_E4M3, DType::FLOAT8_E4M3FN),
    (Dtype::F8_E8M0, DType::FLOAT8_E8M0FNU),
    (Dtype::F8_E4M3FNUZ, DType::FLOAT8_E4M3FNUZ),
    (Dtype::F8_E5M2FNUZ, DType::FLOAT8_E5M2FNUZ),
    (Dtype::I16, DType::INT16),
    (Dtype::U16, DType::UINT16),
    (Dtype::F16, DType::FLOAT16),
    (Dtype::BF16, DType::BFLOAT16),
    (Dtype::I32, DType::INT32),
    (Dtype::U32, DType::UINT32),
    (Dtype::F32, DType::FLOAT32),
    (Dtype::C64, DType::COMPLEX64),
    (Dtype::F64, DType::FLOAT64),
    (Dtype::I64, DType::INT64),
    (Dtype::U64, DType::UINT64),
];

#[derive(Default)]
struct Header {
    tensors: Vec<(String, TensorInfo)>,
    metadata: Option<Metadata>,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with an entry for each tensor")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            match &*name {
                METADATA_KEY => self.metadata = entries.next_value()?,
                _ => self.tensors.push((name, entries.next_value()?)),
            }
        }
        Ok(self)
    }
}

impl Header {
    /// Sorts the tensors by offset, and checks that they are adjacent and have the sizes of their
    /// shapes. Returns the length of the data.
    fn sort_and_validate(&mut self) -> Result<usize, String> {
        self.tensors.sort_unstable_by(|(a, first), (b, second)| {
            (first.data_offsets, a).cmp(&(second.data_offsets, b))
        });
        // JSON allows a repeated key.
        self.tensors.dedup_by(|(a, first), (b, second)| {
            (first.data_offsets, a, first.dtype, &first.shape)
                == (second.data_offsets, b, second.dtype, &second.shape)
        });
        let mut data_len = 0usize;
        for (name, TensorInfo { dtype, shape, data_offsets }) in &self.tensors {
            let multiply = |len: usize, &dim| i64::try_from(dim).ok().and(len.checked_mul(dim));
            let len = shape.iter().try_fold(1, multiply);
            let bits = len.and_then(|len| len.checked_mul(dtype.bitsize()));
            let nbytes = bits.filter(|bits| bits.is_multiple_of(8)).map(|bits| bits / 8);
            let Some(end) = nbytes.and_then(|nbytes| data_len.checked_add(nbytes)) else {
                return Err(format!(
                    "tensor {name:?}: the size of {dtype} {shape:?} overflows or ends inside a byte"
                ));
            };
            if *data_offsets != (data_len, end) {
                return Err(format!(
                    "tensor {name:?}: expected offsets ({data_len}, {end}) for {dtype} {shape:?}, \
                     found {data_offsets:?}"
                ));
            }
            data_len = end;
        }
        Ok(data_len)
    }
}

struct HeaderEntry {
    dtype: Dtype,
    shape: Vec<i64>,
    data: Payload,
}

impl HeaderEntry {
    fn get_dtype(&self) -> Result<DType> {
        let entry = DTYPES.iter().find(|(stored, _)| *stored == self.dtype);
        entry.map(|(_, dtype)| *dtype).ok_or_else(|| {
            error!(
                DType,
                "dtype {} is not supported: expected F4 or a dtype of whole bytes", self.dtype
            )
        })
    }
}

impl TensorSource for HeaderEntry {
    fn value_type(&self) -> Result<ValueType> {
        Ok(ValueType::fixed(self.get_dtype()?, &self.shape))
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        self.data.to_tensor(self.get_dtype()?, &self.shape, ByteOrder::Little, copy).map(Into::into)
    }

    fn get_raw_payload(&self) -> Result<Option<Payload>> {
        Ok(Some(self.data.clone()))
    }
}

/// Returns an error message suffix that lists the formats that support `dtype`.
pub(super) fn get_format_hint(dtype: DType) -> &'static str {
    let is_in_safetensors = DTYPES.iter().any(|(_, candidate)| *candidate == dtype);
    match (is_in_safetensors, dtype.to_onnx().is_ok()) {
        (true, true) => ": use .safetensors, or .pb for one tensor",
        (true, false) => ": use .safetensors",
        (false, true) => ": use .pb, for one tensor",
        (false, false) => "",
    }
}

/// Returns the validated header, and the data that follows it.
fn read_header(file: &Payload) -> Result<(Header, Payload)> {
    let prefix = file.read_prefix(detect::SIGNATURE_LEN)?;
    let to_error = |cause: &dyn Display| {
        // A valid header length can equal the signature of another format.
        let has_json_header = prefix.get(8) == Some(&b'{');
        match detect::detect_foreign_format(&prefix, "a safetensors file") {
            Some(error) if !has_json_header => error,
            _ => error!(
                Malformed,
                "the file is corrupt, truncated, or not a safetensors file: {cause}"
            ),
        }
    };
    let header_len = prefix.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
    if header_len > MAX_HEADER as u64 {
        return Err(to_error(&format_args!(
            "header too large: expected at most {MAX_HEADER} bytes, found {header_len}"
        )));
    }
    let data_start = 8 + header_len as usize;
    if data_start > file.len() {
        return Err(to_error(&format_args!(
            "header extends past the end of the file: expected {data_start} bytes, found {}",
            file.len()
        )));
    }
    let text = file.slice(8..data_start).read()?;
    let text = str::from_utf8(&text).map_err(|cause| to_error(&cause))?;
    let mut header: Header = serde_json::from_str(text).map_err(|cause| to_error(&cause))?;
    let expected = header.sort_and_validate().map_err(|cause| to_error(&cause))?;
    let data = file.slice(data_start..file.len());
    let actual = data.len();
    if actual != expected {
        return Err(to_error(&format_args!("expected {expected} bytes of data, found {actual}")));
    }
    Ok((header, data))
}

pub(super) fn read_file(file: Payload, _: &DataFiles) -> Result<Contents> {
    let (header, data) = read_header(&file)?;
    let make_item = |(name, TensorInfo { dtype, shape, data_offsets }): (String, _)| {
        let shape = shape.into_iter().map(|dim| dim as i64).collect();
        let data = data.slice(data_offsets.0..data_offsets.1);
        Item::new(name, HeaderEntry { dtype, shape, data })
    };
    let items = header.tensors.into_iter().map(make_item).collect();
    Ok(Contents::new(items, header.metadata.unwrap_or_default()))
}

pub(super) fn write_file(contents: &Contents, target: &Target, _: &SaveOptions) -> Result<Saved> {
    let tensors = plan_tensors(contents, target.path())?;
    let file = stage_tensors(contents, &tensors, &contents.metadata, target)?;
    Ok(Saved::new(file.commit()?, tensors.len()))
}

/// A tensor that has been validated for writing as safetensors.
pub(super) struct PlannedTensor<'a> {
    item: &'a Item,
    pub key: String,
    dtype: Dtype,
    shape: Vec<i64>,
    pub size: Size,
}

/// Validates every tensor before any is written to `path`.
pub(super) fn plan_tensors<'a>(
    contents: &'a Contents,
    path: &Path,
) -> Result<Vec<PlannedTensor<'a>>> {
    let plan_item = |item: &'a Item| {
        let value_type = contents.value_type(item)?;
        plan_tensor(item, &value_type).map_err(|error| item.add_context(Some(path), error))
    };
    let mut tensors = contents.items.iter().map(plan_item).collect::<Result<Vec<_>>>()?;
    // Other programs look tensors up by key, so an unnamed tensor is named after its file.
    if let [only] = &mut tensors[..]
        && only.key.is_empty()
    {
        only.key = path.file_stem().unwrap_or_default().to_string_lossy().into();
    }
    Ok(tensors)
}

fn plan_tensor<'a>(item: &'a Item, value_type: &ValueType) -> Result<PlannedTensor<'a>> {
    let (dtype, shape, size) = validate_tensor(&item.name, value_type)?;
    Ok(PlannedTensor { item, key: item.name.clone(), dtype, shape, size })
}

/// Returns the stored dtype, shape and size of a tensor. Fails if the format cannot store it.
pub(super) fn validate_tensor(
    name: &str,
    value_type: &ValueType,
) -> Result<(Dtype, Vec<i64>, Size)> {
    if name == METADATA_KEY {
        bail!(Name, "safetensors reserves the name {METADATA_KEY:?}");
    }
    let ValueType::Tensor(element_type, Some(dims)) = value_type else {
        bail!(DType, "safetensors cannot store {value_type}: use .npz or .pb");
    };
    let Some(&(dtype, _)) = DTYPES.iter().find(|(_, candidate)| candidate == element_type) else {
        bail!(
            DType,
            "safetensors does not support {element_type}{}",
            get_format_hint(*element_type)
        );
    };
    let shape: Vec<_> = dims.iter().map(get_fixed_size).collect();
    let size = Size::from_shape(&shape, element_type.bits())?;
    // Any 8 elements fill whole bytes, so checking the remainder is sufficient and cannot overflow.
    if !(size.len % 8 * element_type.bits()).is_multiple_of(8) {
        bail!(
            Shape,
            "safetensors cannot store {value_type}, which ends inside a byte: expected a \
             multiple of 8 bits, got {} elements of {} bits",
            size.len,
            element_type.bits()
        );
    }
    Ok((dtype, shape, size))
}

/// Writes `tensors` to a staged file, one at a time. The format allows no padding, so they are
/// sorted by decreasing dtype width, which keeps every tensor aligned.
pub(super) fn stage_tensors(
    contents: &Contents,
    tensors: &[PlannedTensor<'_>],
    metadata: &Metadata,
    target: &Target,
) -> Result<StagedFile> {
    let mut ordered = Vec::from_iter(tensors);
    ordered.sort_by_key(|tensor| Reverse(tensor.dtype.bitsize()));
    let header = encode_header(&ordered, metadata)
        .map_err(|error| error.context(target.path().display()))?;
    let mut file = StagedFile::create(target)?;
    file.append(&(header.len() as u64).to_le_bytes())?;
    file.append(&header)?;
    for PlannedTensor { item, .. } in ordered {
        if let Some(raw_weight) = contents.get_raw_weight(item)? {
            file.append_payload(&raw_weight.payload)?;
            continue;
        }
        let value = contents.read_to_host(item)?;
        let payload =
            value.as_tensor().and_then(|tensor| encode_payload(tensor, CopyPolicy::IfNeeded));
        file.append(&payload.map_err(|error| item.add_context(Some(target.path()), error))?)?;
    }
    Ok(file)
}

/// Builds the JSON header, padded so that the data starts on a 64-byte boundary. The `safetensors`
/// crate keeps the metadata in a hash map, so its header would differ from run to run.
fn encode_header(tensors: &[&PlannedTensor<'_>], metadata: &Metadata) -> Result<Vec<u8>> {
    let mut entries = Map::new();
    if !metadata.is_empty() {
        entries.insert(METADATA_KEY.into(), json!(metadata));
    }
    let mut end = 0usize;
    for PlannedTensor { key, dtype, shape, size, .. } in tensors {
        let start = end;
        end = end.checked_add(size.nbytes).ok_or_else(|| {
            error!(
                Limit,
                "tensor {key:?}: the total data size is too large: {start} + {} bytes overflows",
                size.nbytes
            )
        })?;
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
        entries.insert(key.clone(), entry);
    }
    let mut header = serde_json::Value::Object(entries).to_string().into_bytes();
    header.resize((header.len() + 8).next_multiple_of(64) - 8, b' ');
    if header.len() > MAX_HEADER {
        bail!(Limit, "the header of {} bytes would exceed the limit of 100 MB", header.len());
    }
    Ok(header)
}
