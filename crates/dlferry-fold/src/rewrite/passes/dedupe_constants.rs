//! Finds bit-identical constants.
//!
//! A small constant is keyed by the hash of all its bytes. A large constant is keyed by the hash of
//! its prefix and suffix, and is read in full only if that hash collides with another constant's.

use std::hash::BuildHasher;

use dlferry_bridge::Result;
use dlferry_codec::proto::TensorProto;
use dlferry_graph::{
    facts::data_type,
    graph::{Graph, ValueId},
    infer::Analysis,
    weights::WeightReader,
};
use foldhash::{HashMap, quality::RandomState};

/// The name of this pass in a report.
pub const NAME: &str = "dedupe_constants";
/// Length of the hashed prefix and suffix of a large constant. Different weights almost always
/// differ within these bytes.
const AFFIX_BYTES: usize = 256;

#[derive(Default)]
pub struct ConstantPool {
    hasher: RandomState,
    /// The first constant with each prefix-and-suffix hash. On a collision the entry becomes
    /// `None`, and both constants are inserted into `by_contents`.
    by_affixes: HashMap<u64, Option<ValueId>>,
    by_contents: HashMap<u64, ValueId>,
}

impl ConstantPool {
    /// Registers `value`, and returns an equal, earlier constant that can replace it.
    pub fn find_duplicate(
        &mut self,
        graph: &Graph,
        analysis: &Analysis,
        weights: &WeightReader<'_>,
        value: ValueId,
    ) -> Result<Option<ValueId>> {
        let get_numeric_constant =
            |value| graph.constant(value).filter(|t| t.data_type != Some(data_type::STRING));
        let Some(tensor) = get_numeric_constant(value) else { return Ok(None) };
        let bytes = weights.read_bytes(tensor)?;
        let hash = |tensor: &TensorProto, bytes: &[u8]| {
            self.hasher.hash_one((tensor.data_type, &tensor.dims, bytes))
        };
        if bytes.len() > 2 * AFFIX_BYTES {
            let affix_hash = hash(
                tensor,
                &[&bytes[..AFFIX_BYTES], &bytes[bytes.len() - AFFIX_BYTES..]].concat(),
            );
            let Some(first) = self.by_affixes.get_mut(&affix_hash) else {
                self.by_affixes.insert(affix_hash, Some(value));
                return Ok(None);
            };
            if let Some(first) = first.take()
                && let Some(other) = get_numeric_constant(first)
            {
                self.by_contents.entry(hash(other, &weights.read_bytes(other)?)).or_insert(first);
            }
        }
        let earlier = *self.by_contents.entry(hash(tensor, &bytes)).or_insert(value);
        if earlier == value {
            return Ok(None);
        }
        let Some(other) = get_numeric_constant(earlier) else { return Ok(None) };
        // A graph output of a newer dtype could need an Identity that no runtime implements.
        let is_irreplaceable = graph[value].is_pinned
            || (graph[value].is_output && !analysis[value].has_basic_dtype());
        let is_equal = (other.data_type, &other.dims) == (tensor.data_type, &tensor.dims)
            && weights.read_bytes(other)? == bytes;
        Ok(if is_equal && !is_irreplaceable { Some(earlier) } else { None })
    }
}
