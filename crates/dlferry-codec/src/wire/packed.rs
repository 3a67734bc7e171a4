//! Repeated numbers that stay encoded until they are needed.
//!
//! Protobuf allows such a field to be any mix of packed runs and single entries. A packed run is
//! kept as a slice of the input, and consecutive single entries are collected into one run.

use std::{fmt, marker::PhantomData};

use bytes::{Buf, Bytes};
use dlferry_bridge::Result;
use prost::encoding::{DecodeContext, WireType, check_wire_type, skip_field};

use super::{
    encoder::{Alignment, Encoder},
    field::{DecodeResult, Field, Recorder, get_delimited_len, merge_payload},
};
use crate::io::Payload;

/// A typed field of a tensor, which stays encoded so that opening a model does not parse its
/// weights. [`TensorProto::to_tensor`](crate::proto::TensorProto::to_tensor) decodes it.
#[derive(Clone, Default)]
pub struct Packed<T>(Option<Box<Runs>>, PhantomData<T>);

#[derive(Clone, Default)]
struct Runs {
    /// The runs that are complete.
    closed: Vec<Bytes>,
    /// The single entries after the last complete run.
    open: Vec<u8>,
}

impl<T> Packed<T> {
    /// Returns true if the field has no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Yields the encoded entries in non-empty runs.
    pub(crate) fn iter_runs(&self) -> impl Iterator<Item = &[u8]> {
        let runs = self
            .0
            .iter()
            .flat_map(|runs| runs.closed.iter().map(|run| &run[..]).chain([&runs.open[..]]));
        runs.filter(|run| !run.is_empty())
    }

    /// Returns the complete runs, which may be handles of a file.
    pub(crate) fn get_closed_runs(&self) -> &[Bytes] {
        self.0.as_ref().map_or(&[], |runs| &runs.closed)
    }

    /// Returns the same field with every run in memory.
    pub(crate) fn read(&self) -> Result<Self> {
        let mut runs = self.0.clone();
        for run in runs.iter_mut().flat_map(|runs| &mut runs.closed) {
            *run = Payload::from(run.clone()).read()?;
        }
        Ok(Self(runs, PhantomData))
    }

    /// Returns the encoded entries if they are exactly one packed run.
    pub(crate) fn get_single_run(&self) -> Option<&Bytes> {
        let runs = self.0.as_ref()?;
        match &runs.closed[..] {
            [run] if runs.open.is_empty() => Some(run),
            _ => None,
        }
    }
}

impl<T> PartialEq for Packed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.iter_runs().flatten().eq(other.iter_runs().flatten())
    }
}

impl<T> fmt::Debug for Packed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Packed({} bytes)", self.iter_runs().map(<[u8]>::len).sum::<usize>())
    }
}

trait Entry {
    /// The wire type of an unpacked entry.
    const WIRE: WireType = WireType::Varint;
}

impl Entry for i32 {}
impl Entry for i64 {}
impl Entry for u64 {}
impl Entry for f32 {
    const WIRE: WireType = WireType::ThirtyTwoBit;
}
impl Entry for f64 {
    const WIRE: WireType = WireType::SixtyFourBit;
}

impl<T: Entry> Field for Packed<T> {
    fn accepts_wire_type(wire: WireType) -> bool {
        wire == T::WIRE || wire == WireType::LengthDelimited
    }

    fn merge(
        &mut self,
        wire: WireType,
        input: &mut impl Buf,
        depth: DecodeContext,
    ) -> DecodeResult {
        if wire != WireType::LengthDelimited {
            check_wire_type(T::WIRE, wire)?;
            let consumed = &mut self.0.get_or_insert_default().open;
            return skip_field(wire, 0, &mut Recorder { input, consumed }, depth);
        }
        let mut run = None;
        merge_payload(&mut run, wire, input, depth)?;
        if let Some(run) = run.filter(|run| !run.is_empty()) {
            let runs = self.0.get_or_insert_default();
            if !runs.open.is_empty() {
                runs.closed.push(std::mem::take(&mut runs.open).into());
            }
            runs.closed.push(run);
        }
        Ok(())
    }

    fn compute_wire_len(&self, tag: u32, _: Alignment) -> usize {
        self.iter_runs().map(|run| get_delimited_len(tag, run.len())).sum()
    }

    fn write(&self, tag: u32, out: &mut Encoder) {
        let Some(runs) = &self.0 else { return };
        runs.closed.write(tag, out);
        if !runs.open.is_empty() {
            out.write_header(tag, runs.open.len());
            out.frame.extend_from_slice(&runs.open);
        }
    }
}
