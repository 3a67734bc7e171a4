//! Aligns a tensor's payload to 64 bytes in the file, without changing the decoded message.
//!
//! A misaligned payload has to be copied on load. Protobuf keeps the last value of a scalar field
//! that occurs twice, so dummy `data_type` fields pad the payload and the real field comes last.
//! The total padding is constant, so no enclosing length depends on the tensor's offset.

use bytes::Bytes;

use crate::{
    io::LARGE_PAYLOAD,
    proto::TensorProto,
    wire::{Alignment, Encoder, Field, Fields, Framing, get_delimited_len},
};

const ALIGNMENT: usize = 64;
/// Dummy fields have 2 or 3 bytes, so a gap of 1 is padded as 65, and at least 2 bytes must follow.
const PADDING_LEN: usize = ALIGNMENT + 3;
const SHORT_DUMMY_FIELD: &[u8] = &[0x10, 0];
const LONG_DUMMY_FIELD: &[u8] = &[0x10, 0x80, 0x01];

const DATA_TYPE: u32 = 2;
const FLOAT_DATA: u32 = 4;
const RAW_DATA: u32 = 9;
const DOUBLE_DATA: u32 = 10;

impl Framing for TensorProto {
    fn compute_framed_len(&self, align: Alignment) -> usize {
        let padding = if self.get_payload_to_align(align).is_some() { PADDING_LEN } else { 0 };
        self.compute_fields_len(align) + padding
    }

    fn write_framed(&self, out: &mut Encoder) {
        let Some((tag, payload)) = self.get_payload_to_align(out.align) else {
            return self.write_fields(out);
        };
        let mut other_fields = Self { data_type: None, ..self.clone() };
        match tag {
            FLOAT_DATA => other_fields.float_data = Default::default(),
            DOUBLE_DATA => other_fields.double_data = Default::default(),
            _ => other_fields.raw_data = None,
        }
        other_fields.write_fields(out);
        let start = out.len() + get_delimited_len(tag, payload.len()) - payload.len();
        let leading_len = match start.next_multiple_of(ALIGNMENT) - start {
            1 => ALIGNMENT + 1,
            gap => gap,
        };
        write_padding(out, leading_len);
        payload.write(tag, out);
        write_padding(out, PADDING_LEN - leading_len);
        self.data_type.write(DATA_TYPE, out);
    }
}

impl TensorProto {
    /// Returns the field number and bytes of a large payload that a reader could share.
    fn get_payload_to_align(&self, align: Alignment) -> Option<(u32, &Bytes)> {
        if align == Alignment::Off || self.data_type.is_none() {
            return None;
        }
        let (tag, payload) = if let Some(raw) = &self.raw_data {
            (RAW_DATA, raw)
        } else if let Some(floats) = self.float_data.get_single_run() {
            (FLOAT_DATA, floats)
        } else {
            (DOUBLE_DATA, self.double_data.get_single_run()?)
        };
        if payload.len() >= LARGE_PAYLOAD { Some((tag, payload)) } else { None }
    }
}

fn write_padding(out: &mut Encoder, mut len: usize) {
    while len > 0 {
        let padding = if len % 2 == 1 { LONG_DUMMY_FIELD } else { SHORT_DUMMY_FIELD };
        out.frame.extend_from_slice(padding);
        len -= padding.len();
    }
}
