//! The traits that messages implement, and the macro that defines a message.

use std::fmt::Debug;

use bytes::{Buf, BufMut, Bytes};
use prost::{
    DecodeError,
    encoding::{self, DecodeContext, WireType},
};

use super::{
    encoder::{Alignment, Encoder},
    field::{DecodeResult, Field, FieldItem, UnknownFields, get_delimited_len},
};
use crate::io::{MessageCursor, Payload};

/// A message's fields. `message!` implements this.
pub(crate) trait Fields: Clone + Debug + Default + Send + Sync {
    fn merge_field(
        &mut self,
        tag: u32,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult;
    /// Returns true if the schema specifies another wire type for the field `tag`.
    fn is_mistyped(tag: u32, wire: WireType) -> bool;
    fn unknown_fields_mut(&mut self) -> &mut UnknownFields;
    fn compute_fields_len(&self, align: Alignment) -> usize;
    fn write_fields(&self, out: &mut Encoder);
    fn has_unknown_fields(&self) -> bool;
}

/// The encoding of a whole message: its fields, and for a tensor the padding that aligns them.
pub(crate) trait Framing: Fields {
    fn compute_framed_len(&self, align: Alignment) -> usize {
        self.compute_fields_len(align)
    }

    fn write_framed(&self, out: &mut Encoder) {
        self.write_fields(out);
    }

    fn to_encoder(&self, align: Alignment) -> Encoder {
        let mut out = Encoder::new(align);
        self.write_framed(&mut out);
        out
    }

    /// Decodes `bytes`, and rejects a top-level field of the wrong wire type. The payloads in the
    /// result are slices of `bytes`, except that small ones are copied out of a file.
    fn parse(bytes: &Bytes) -> Result<Self, DecodeError> {
        parse_message(bytes, Mistyped::Reject)
    }

    /// Decodes `bytes` as leniently as protobuf does, so that one message type may decode as
    /// another.
    fn parse_leniently(bytes: &Bytes) -> Result<Self, DecodeError> {
        parse_message(bytes, Mistyped::KeepAsUnknown)
    }
}

fn parse_message<M: Framing>(bytes: &Bytes, mistyped: Mistyped) -> Result<M, DecodeError> {
    let mut message = M::default();
    let mut adapter = ProstAdapter { message: &mut message, mistyped };
    let payload = Payload::from(bytes.clone());
    if payload.is_from_file() {
        let mut cursor = MessageCursor::new(&payload);
        let result = prost::Message::merge(&mut adapter, &mut cursor);
        #[allow(deprecated, reason = "prost has no other constructor for a decode error")]
        cursor.finish().map_err(|error| DecodeError::new(error.to_string()))?;
        result?;
    } else {
        prost::Message::merge(&mut adapter, bytes.clone())?;
    }
    Ok(message)
}

impl<M: Framing> FieldItem for M {}
impl<M: Framing> Field for M {
    fn merge(
        &mut self,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        let mut adapter = ProstAdapter { message: self, mistyped: Mistyped::KeepAsUnknown };
        encoding::message::merge(wire, &mut adapter, input, depth)
    }

    fn compute_wire_len(&self, tag: u32, align: Alignment) -> usize {
        get_delimited_len(tag, self.compute_framed_len(align))
    }

    fn write(&self, tag: u32, out: &mut Encoder) {
        out.write_header(tag, self.compute_framed_len(out.align));
        self.write_framed(out);
    }
}

impl<M: Fields> Fields for Box<M> {
    fn merge_field(
        &mut self,
        tag: u32,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        M::merge_field(self, tag, wire, input, depth)
    }

    fn is_mistyped(tag: u32, wire: WireType) -> bool {
        M::is_mistyped(tag, wire)
    }

    fn unknown_fields_mut(&mut self) -> &mut UnknownFields {
        M::unknown_fields_mut(self)
    }

    fn compute_fields_len(&self, align: Alignment) -> usize {
        M::compute_fields_len(self, align)
    }

    fn write_fields(&self, out: &mut Encoder) {
        M::write_fields(self, out);
    }

    fn has_unknown_fields(&self) -> bool {
        M::has_unknown_fields(self)
    }
}

impl<M: Framing> Framing for Box<M> {
    fn compute_framed_len(&self, align: Alignment) -> usize {
        M::compute_framed_len(self, align)
    }

    fn write_framed(&self, out: &mut Encoder) {
        M::write_framed(self, out);
    }
}

/// The policy for a field whose wire type differs from the schema.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mistyped {
    /// Fails. This distinguishes a model from a tensor, since both use the same field numbers.
    Reject,
    /// Keeps the field as an unknown field, as protobuf does.
    KeepAsUnknown,
}

/// Lets prost decode a message without exposing prost's traits on the public types.
#[derive(Debug)]
struct ProstAdapter<'a, M> {
    message: &'a mut M,
    mistyped: Mistyped,
}

impl<M: Framing> prost::Message for ProstAdapter<'_, M> {
    fn merge_field(
        &mut self,
        tag: u32,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        if M::is_mistyped(tag, wire) && self.mistyped == Mistyped::KeepAsUnknown {
            return self.message.unknown_fields_mut().merge(tag, wire, input, depth);
        }
        self.message.merge_field(tag, wire, input, depth)
    }

    fn encode_raw(&self, _: &mut impl BufMut) {
        unreachable!("messages are written by `Encoder`");
    }

    fn encoded_len(&self) -> usize {
        self.message.compute_framed_len(Alignment::Off)
    }

    fn clear(&mut self) {
        *self.message = M::default();
    }
}

/// Selects the function that decodes a field. Only a tensor's `raw_data` may stay in its file.
macro_rules! merge_field {
    (raw_data) => {
        $crate::wire::merge_payload
    };
    ($other:ident) => {
        $crate::wire::Field::merge
    };
}
pub(crate) use merge_field;

/// Defines a message's struct, and implements [`Fields`] for it. Each field is written as
/// `number name: type;`. A member of a `oneof` adds `, clears` and the names of the other members.
macro_rules! message {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $tag:literal $field:ident: $kind:ty
            $(, clears $($other:ident)+)?;)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $kind,)*
            pub(crate) unknown_fields: $crate::wire::UnknownFields,
        }

        impl $crate::wire::Fields for $name {
            fn merge_field(
                &mut self,
                tag: u32,
                wire: $crate::wire::WireType,
                input: &mut impl ::bytes::Buf,
                depth: $crate::wire::DecodeContext,
            ) -> $crate::wire::DecodeResult {
                match tag {
                    $($tag => {
                        $($(self.$other = None;)+)?
                        $crate::wire::merge_field!($field)(&mut self.$field, wire, input, depth)
                    })*
                    _ => self.unknown_fields.merge(tag, wire, input, depth),
                }
            }

            fn is_mistyped(tag: u32, wire: $crate::wire::WireType) -> bool {
                match tag {
                    $($tag => !<$kind as $crate::wire::Field>::accepts_wire_type(wire),)*
                    _ => false,
                }
            }

            fn unknown_fields_mut(&mut self) -> &mut $crate::wire::UnknownFields {
                &mut self.unknown_fields
            }

            fn compute_fields_len(&self, align: $crate::wire::Alignment) -> usize {
                self.unknown_fields.compute_wire_len()
                    $(+ $crate::wire::Field::compute_wire_len(&self.$field, $tag, align))*
            }

            fn write_fields(&self, out: &mut $crate::wire::Encoder) {
                $($crate::wire::Field::write(&self.$field, $tag, out);)*
                self.unknown_fields.write(out);
            }

            fn has_unknown_fields(&self) -> bool {
                !self.unknown_fields.is_empty()
            }
        }
    };
}
pub(crate) use message;
