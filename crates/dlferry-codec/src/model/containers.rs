//! Converts `SequenceProto`, `OptionalProto` and `MapProto` to and from values.
//!
//! A sequence has one list for each element kind, and only one list may be non-empty. Optionals and
//! maps are converted through a sequence, so that the kinds are dispatched only once.

use bytes::Bytes;
use dlferry_bridge::{CopyPolicy, DType, MapKey, Result, Value, ValueType, bail};

use super::tensor_container::TensorContainer;
use crate::proto::sequence_data_type::{MAP, OPTIONAL, SEQUENCE, TENSOR};
use crate::{
    formats::detect,
    io::DataFiles,
    proto::{
        MapProto, OptionalProto, SequenceProto, TensorProto, data_type,
        walk::{AnyTensor, AnyTensorMut},
    },
    tensor::sparse,
    wire::Fields,
};

impl SequenceProto {
    pub(crate) fn read(&self, files: &DataFiles, copy: CopyPolicy) -> Result<Vec<Value>> {
        if self.has_mixed_kinds() {
            bail!(
                Malformed,
                "the sequence contains values of several kinds: expected one, found tensor, sparse \
                 tensor, sequence, map and optional counts {:?}",
                self.get_list_lengths()
            );
        }
        let tensors = self.tensor_values.iter().map(|tensor| tensor.read(files, copy));
        let sparse =
            self.sparse_tensor_values.iter().map(|stored| sparse::to_dense(stored, files, copy));
        let sequences =
            self.sequence_values.iter().map(|inner| inner.read(files, copy).map(Value::Sequence));
        let maps = self.map_values.iter().map(|map| map.read(files, copy));
        let optionals = self.optional_values.iter().map(|optional| optional.read(files, copy));
        let items = tensors.chain(sparse).chain(sequences).chain(maps).chain(optionals);
        items
            .enumerate()
            .map(|(index, item)| item.map_err(|error| error.context(format_args!("item {index}"))))
            .collect()
    }

    /// Returns true if this message was probably encoded as a sequence. A serialized tensor can
    /// also decode as a sequence.
    pub(crate) fn is_plausible(&self) -> bool {
        let lengths = self.get_list_lengths();
        let Some(kind @ TENSOR..=OPTIONAL) = self.elem_type else { return false };
        let has_only_that_kind = lengths[kind as usize - 1] == lengths.iter().sum::<usize>();
        let name = self.name.as_deref().unwrap_or_default();
        !self.has_unknown_fields()
            && has_only_that_kind
            && self.tensor_values.iter().all(detect::is_tensor)
            && !name.iter().any(u8::is_ascii_control)
    }

    fn has_mixed_kinds(&self) -> bool {
        self.get_list_lengths().iter().filter(|len| **len > 0).count() > 1
    }

    /// Returns the length of each list, in the order of the `elem_type` values.
    fn get_list_lengths(&self) -> [usize; 5] {
        [
            self.tensor_values.len(),
            self.sparse_tensor_values.len(),
            self.sequence_values.len(),
            self.map_values.len(),
            self.optional_values.len(),
        ]
    }

    /// Encodes `items`, whose type is `declared` or, if that is unknown, the type of the first
    /// item.
    pub(crate) fn from_items<'a>(
        items: impl IntoIterator<Item = &'a Value>,
        declared: &ValueType,
    ) -> Result<Self> {
        let mut sequence = Self { elem_type: Some(get_elem_type(declared)), ..Self::default() };
        for item in items {
            let kind = match (item, declared) {
                (Value::None, _) | (_, ValueType::Optional(_)) => {
                    sequence
                        .optional_values
                        .push(OptionalProto::from_value(item, get_item_type(declared))?);
                    OPTIONAL
                }
                (Value::Sequence(items), _) => {
                    sequence
                        .sequence_values
                        .push(Self::from_items(items, get_item_type(declared))?);
                    SEQUENCE
                }
                (Value::Map(entries), _) => {
                    sequence.map_values.push(MapProto::from_entries(entries, declared)?);
                    MAP
                }
                _ => {
                    let tensor = TensorProto::from_value("", item, CopyPolicy::IfNeeded)?;
                    sequence.tensor_values.push(tensor);
                    TENSOR
                }
            };
            sequence.elem_type = Some(kind);
        }
        if sequence.has_mixed_kinds() {
            bail!(
                DType,
                "a sequence cannot contain values of several kinds: got tensor, sparse tensor, \
                 sequence, map and optional counts {:?}",
                sequence.get_list_lengths()
            );
        }
        Ok(sequence)
    }
}

/// An optional has the same encoding as a sequence of at most one item.
impl OptionalProto {
    pub(crate) fn read(&self, files: &DataFiles, copy: CopyPolicy) -> Result<Value> {
        fn to_list<T: Clone>(value: &Option<Box<T>>) -> Vec<T> {
            value.as_deref().cloned().into_iter().collect()
        }
        let sequence = SequenceProto {
            tensor_values: to_list(&self.tensor_value),
            sparse_tensor_values: to_list(&self.sparse_tensor_value),
            sequence_values: to_list(&self.sequence_value),
            map_values: to_list(&self.map_value),
            optional_values: to_list(&self.optional_value),
            ..SequenceProto::default()
        };
        Ok(sequence.read(files, copy)?.pop().unwrap_or(Value::None))
    }

    pub(crate) fn from_value(value: &Value, declared: &ValueType) -> Result<Self> {
        let present = if matches!(value, Value::None) { None } else { Some(value) };
        let mut sequence = SequenceProto::from_items(present, declared)?;
        Ok(Self {
            elem_type: sequence.elem_type,
            tensor_value: sequence.tensor_values.pop().map(Box::new),
            sequence_value: sequence.sequence_values.pop().map(Box::new),
            map_value: sequence.map_values.pop().map(Box::new),
            optional_value: sequence.optional_values.pop().map(Box::new),
            ..Self::default()
        })
    }
}

impl MapProto {
    pub(crate) fn read(&self, files: &DataFiles, copy: CopyPolicy) -> Result<Value> {
        let values = match &self.values {
            Some(values) => values.read(files, copy)?,
            None => Vec::new(),
        };
        let strings = self.string_keys.iter().map(|key| MapKey::String(key.to_vec()));
        let keys: Vec<_> = self.keys.iter().copied().map(MapKey::Int).chain(strings).collect();
        if keys.len() != values.len() {
            bail!(Length, "the map has {} keys but {} values", keys.len(), values.len());
        }
        Ok(Value::Map(keys.into_iter().zip(values).collect()))
    }

    pub(crate) fn from_entries(entries: &[(MapKey, Value)], declared: &ValueType) -> Result<Self> {
        let values = SequenceProto::from_items(
            entries.iter().map(|(_, value)| value),
            get_item_type(declared),
        )?;
        let mut map = Self { values: Some(Box::new(values)), ..Self::default() };
        for (key, _) in entries {
            match key {
                MapKey::Int(key) => map.keys.push(*key),
                MapKey::String(key) => map.string_keys.push(Bytes::copy_from_slice(key)),
            }
        }
        let has_int_keys = !map.keys.is_empty();
        let has_string_keys = !map.string_keys.is_empty();
        if has_int_keys && has_string_keys {
            bail!(
                DType,
                "a map cannot have both integer and string keys: got {} integer and {} string keys",
                map.keys.len(),
                map.string_keys.len()
            );
        }
        map.key_type = Some(match declared {
            _ if has_string_keys => data_type::STRING,
            ValueType::Map(None, _) if !has_int_keys => data_type::STRING,
            ValueType::Map(Some(dtype), _) => dtype.to_onnx()?,
            _ => DType::INT64.to_onnx()?,
        });
        Ok(map)
    }
}

fn get_elem_type(declared: &ValueType) -> i32 {
    match declared {
        ValueType::Sequence(_) => SEQUENCE,
        ValueType::Map(..) => MAP,
        ValueType::Optional(_) => OPTIONAL,
        _ => TENSOR,
    }
}

/// Returns the element type of the container type `declared`.
pub(crate) fn get_item_type(declared: &ValueType) -> &ValueType {
    match declared {
        ValueType::Sequence(inner) | ValueType::Optional(inner) | ValueType::Map(_, inner) => inner,
        _ => &ValueType::Unknown,
    }
}

impl TensorContainer for TensorProto {
    fn for_each_tensor(&mut self, visit: &mut dyn FnMut(&mut TensorProto)) {
        visit(self);
    }
}

impl TensorContainer for MapProto {
    fn for_each_tensor(&mut self, visit: &mut dyn FnMut(&mut TensorProto)) {
        if let Some(values) = &mut self.values {
            values.for_each_tensor(visit);
        }
    }
}

/// Implements [`TensorContainer`] for a container, given its sparse tensor field and then its other
/// fields. The fields are lists in a sequence, and `Option`s in an optional.
macro_rules! impl_tensor_container {
    ($message:ty: $sparse:ident, $($nested:ident),*) => {
        impl TensorContainer for $message {
            fn for_each_tensor(&mut self, visit: &mut dyn FnMut(&mut TensorProto)) {
                for sparse in self.$sparse.iter_mut() {
                    AnyTensorMut::for_each_dense(AnyTensor::Sparse(sparse), visit);
                }
                $(self.$nested.iter_mut().for_each(|nested| nested.for_each_tensor(visit));)*
            }
        }
    };
}

impl_tensor_container!(SequenceProto: sparse_tensor_values,
    tensor_values, sequence_values, map_values, optional_values);
impl_tensor_container!(OptionalProto: sparse_tensor_value,
    tensor_value, sequence_value, map_value, optional_value);
