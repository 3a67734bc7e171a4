//! Decodes and encodes each protobuf field type, and computes its encoded length.

use bytes::{Buf, BufMut, Bytes};
use prost::encoding::{self, DecodeContext, WireType, encode_key, encoded_len_varint, key_len};

use super::{
    encoder::{Alignment, Encoder},
    text::Text,
};
use crate::io::LARGE_PAYLOAD;

pub(crate) type DecodeResult = Result<(), prost::DecodeError>;

pub(crate) trait Field {
    /// Returns true if `wire` is a valid wire type for this field.
    fn accepts_wire_type(wire: WireType) -> bool {
        wire == WireType::LengthDelimited
    }

    fn merge(&mut self, wire: WireType, input: &mut impl Buf, depth: DecodeContext)
    -> DecodeResult;
    fn compute_wire_len(&self, tag: u32, align: Alignment) -> usize;
    fn write(&self, tag: u32, out: &mut Encoder);
}

/// Returns the size of a length-delimited field with `len` bytes of contents.
pub(crate) fn get_delimited_len(tag: u32, len: usize) -> usize {
    key_len(tag) + encoded_len_varint(len as u64) + len
}

/// The type of one occurrence of a field. An `Option` or a `Vec` of it is also a field.
pub(super) trait FieldItem: Field + Default {
    /// Decodes one occurrence, which for numbers may be a packed run, and appends it to `list`.
    fn append(
        list: &mut Vec<Self>,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        // Most lists have one or two items and messages are large, so `Vec`'s initial capacity of
        // four would waste memory.
        if list.len() < 2 {
            list.reserve_exact(1);
        }
        let index = list.len();
        list.push(Self::default());
        list[index].merge(wire, input, depth)
    }
}

impl<T: FieldItem> Field for Option<T> {
    fn accepts_wire_type(wire: WireType) -> bool {
        T::accepts_wire_type(wire)
    }

    fn merge(
        &mut self,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        self.get_or_insert_default().merge(wire, input, depth)
    }

    fn compute_wire_len(&self, tag: u32, align: Alignment) -> usize {
        self.as_ref().map_or(0, |item| item.compute_wire_len(tag, align))
    }

    fn write(&self, tag: u32, out: &mut Encoder) {
        if let Some(item) = self {
            item.write(tag, out);
        }
    }
}

impl<T: FieldItem> Field for Vec<T> {
    fn accepts_wire_type(wire: WireType) -> bool {
        T::accepts_wire_type(wire) || wire == WireType::LengthDelimited
    }

    fn merge(
        &mut self,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        T::append(self, wire, input, depth)
    }

    fn compute_wire_len(&self, tag: u32, align: Alignment) -> usize {
        self.iter().map(|item| item.compute_wire_len(tag, align)).sum()
    }

    fn write(&self, tag: u32, out: &mut Encoder) {
        self.iter().for_each(|item| item.write(tag, out));
    }
}

macro_rules! impl_numeric_fields {
    ($($rust:ty => $codec:ident as $wire:ident),*) => {$(
        impl Field for $rust {
            fn accepts_wire_type(wire: WireType) -> bool {
                wire == WireType::$wire
            }

            fn merge(
                &mut self,
                wire: WireType,
                input: &mut impl Buf,
                depth: DecodeContext,
            ) -> DecodeResult {
                encoding::$codec::merge(wire, self, input, depth)
            }

            fn compute_wire_len(&self, tag: u32, _: Alignment) -> usize {
                encoding::$codec::encoded_len(tag, self)
            }

            fn write(&self, tag: u32, out: &mut Encoder) {
                encoding::$codec::encode(tag, self, &mut out.frame);
            }
        }

        impl FieldItem for $rust {
            fn append(
                list: &mut Vec<Self>,
                wire: WireType,
                input: &mut impl Buf,
                depth: DecodeContext,
            ) -> DecodeResult {
                encoding::$codec::merge_repeated(wire, list, input, depth)
            }
        }
    )*};
}

impl_numeric_fields!(i32 => int32 as Varint, i64 => int64 as Varint, f32 => float as ThirtyTwoBit);

impl FieldItem for Bytes {}
impl Field for Bytes {
    fn merge(
        &mut self,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        match peek_delimited(wire, input) {
            // `copy_to_bytes` would leave a field of this length in its file.
            Some((header_len, len @ LARGE_PAYLOAD..)) => {
                let mut contents = vec![0; len];
                input.advance(header_len);
                input.copy_to_slice(&mut contents);
                *self = contents.into();
                Ok(())
            }
            _ => encoding::bytes::merge(wire, self, input, depth),
        }
    }

    fn compute_wire_len(&self, tag: u32, _: Alignment) -> usize {
        get_delimited_len(tag, self.len())
    }

    fn write(&self, tag: u32, out: &mut Encoder) {
        out.write_header(tag, self.len());
        out.append_payload(self);
    }
}

impl FieldItem for Text {}
impl Field for Text {
    fn merge(
        &mut self,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        self.0.merge(wire, input, depth)
    }

    fn compute_wire_len(&self, tag: u32, align: Alignment) -> usize {
        self.0.compute_wire_len(tag, align)
    }

    fn write(&self, tag: u32, out: &mut Encoder) {
        self.0.write(tag, out);
    }
}

/// Decodes a tensor's values without reading them: a large payload stays in its file.
pub(crate) fn merge_payload(
    payload: &mut Option<Bytes>,
    wire: WireType,
    input: &mut impl Buf,
    depth: DecodeContext,
) -> DecodeResult {
    encoding::bytes::merge(wire, payload.get_or_insert_default(), input, depth)
}

/// Returns the prefix and content lengths if `input` starts with a complete length-delimited value.
fn peek_delimited(wire: WireType, input: &impl Buf) -> Option<(usize, usize)> {
    if wire != WireType::LengthDelimited {
        return None;
    }
    let mut rest = input.chunk();
    let len = usize::try_from(encoding::decode_varint(&mut rest).ok()?).ok()?;
    let header_len = input.chunk().len() - rest.len();
    (len <= input.remaining() - header_len).then_some((header_len, len))
}

/// Consumes one value of any wire type from `input`, and returns its encoding.
fn take_value(
    tag: u32,
    wire: WireType,
    input: &mut impl Buf,
    depth: DecodeContext,
) -> Result<Bytes, prost::DecodeError> {
    if let Some((header_len, len)) = peek_delimited(wire, input) {
        return Ok(input.copy_to_bytes(header_len + len));
    }
    let mut recorder = Recorder { input, consumed: &mut Vec::new() };
    encoding::skip_field(wire, tag, &mut recorder, depth)?;
    Ok(std::mem::take(recorder.consumed).into())
}

/// A `Buf` that copies the bytes consumed from `input` to `consumed`.
pub(super) struct Recorder<'a, B> {
    pub input: &'a mut B,
    pub consumed: &'a mut Vec<u8>,
}

impl<B: Buf> Buf for Recorder<'_, B> {
    fn remaining(&self) -> usize {
        self.input.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.input.chunk()
    }

    fn advance(&mut self, count: usize) {
        self.consumed.put((&mut *self.input).take(count));
    }
}

/// The encoded fields that are not in the schema.
#[derive(Clone, Debug, Default, PartialEq)]
#[expect(clippy::box_collection, reason = "nearly always empty, and part of every message")]
pub(crate) struct UnknownFields(Option<Box<Vec<(u32, WireType, Bytes)>>>);

impl UnknownFields {
    pub fn merge(
        &mut self,
        tag: u32,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        let value = take_value(tag, wire, input, depth)?;
        self.0.get_or_insert_default().push((tag, wire, value));
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    pub fn compute_wire_len(&self) -> usize {
        self.iter().map(|(tag, _, value)| key_len(*tag) + value.len()).sum()
    }

    pub fn write(&self, out: &mut Encoder) {
        for (tag, wire, value) in self.iter() {
            encode_key(*tag, *wire, &mut out.frame);
            out.append_payload(value);
        }
    }

    fn iter(&self) -> impl Iterator<Item = &(u32, WireType, Bytes)> {
        self.0.iter().flat_map(|fields| fields.iter())
    }
}

/// Consumes the varint or length after a field's key, and returns the field's remaining length.
/// That is 0 for the start or end of a group, whose members are separate fields.
pub(crate) fn decode_body_len(wire: WireType, input: &mut impl Buf) -> Option<u64> {
    match wire {
        WireType::Varint => encoding::decode_varint(input).ok().map(|_| 0),
        WireType::LengthDelimited => encoding::decode_varint(input).ok(),
        WireType::ThirtyTwoBit => Some(4),
        WireType::SixtyFourBit => Some(8),
        WireType::StartGroup | WireType::EndGroup => Some(0),
    }
}
