//! Protobuf encoding and decoding, built on prost's decoder.
//!
//! prost's derived messages drop unknown fields, reject names that are not UTF-8, and parse packed
//! fields eagerly, so opening a model would take time proportional to its weights. The `message!`
//! macro replaces the derive, and keeps all three as slices of the input.

pub(crate) mod encoder;
pub(crate) mod field;
pub(crate) mod message;
pub(crate) mod packed;
pub(crate) mod text;

pub(crate) use bytes::Bytes;
pub(crate) use encoder::{Alignment, EncodedChunk, Encoder};
pub(crate) use field::{
    DecodeResult, Field, UnknownFields, decode_body_len, get_delimited_len, merge_payload,
};
pub(crate) use message::{Fields, Framing, merge_field, message};
pub(crate) use packed::Packed;
pub(crate) use prost::encoding::{DecodeContext, WireType};
pub(crate) use text::Text;
