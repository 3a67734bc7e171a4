//! Operations on the facts of sequences, optionals and maps.

use std::rc::Rc;

use super::{Contents, Fact, MAX_ELEMENTS, Optional, Sequence};
use crate::symbols::{Sym, Symbols};

/// The combined per-item memory overhead of a sequence in ONNX Runtime and in this crate.
pub const ITEM_BYTES: u64 = 1024;

impl Sequence {
    /// Creates a sequence of `len` items that each satisfy `item`.
    pub fn new_uniform(item: &Fact, len: Sym) -> Self {
        let count = len.known().and_then(|len| u64::try_from(len).ok());
        let bytes = count
            .zip(Self::get_item_bytes(item))
            .map(|(count, item_bytes)| count.saturating_mul(item_bytes));
        let item = if item.can_be_item() { item.without_elements() } else { Fact::default() };
        Self { item, len, items: None, bytes }
    }

    pub fn from_items(mut items: Vec<Fact>) -> Self {
        for item in items.iter_mut().filter(|item| !item.can_be_item()) {
            *item = Fact::default();
        }
        let mut item = items.first().cloned().unwrap_or_default();
        let mut bytes = Some(0u64);
        for other in &items {
            item = item.generalize(other, &|| Sym::VARIES);
            bytes = bytes.zip(Self::get_item_bytes(other)).map(|(a, b)| a.saturating_add(b));
        }
        let len = Sym::Known(items.len() as i64);
        let items = if items.len() <= MAX_ELEMENTS { Some(items) } else { None };
        Self { item, len, items, bytes }
    }

    /// Returns the memory usage of `item` as part of a sequence, in bytes.
    pub fn get_item_bytes(item: &Fact) -> Option<u64> {
        Some(item.nbytes()?.saturating_add(ITEM_BYTES))
    }

    /// Returns the fact of an arbitrary item.
    pub fn get_any_item(&self, symbols: &Symbols) -> Fact {
        self.item.with_fresh_dims(symbols)
    }

    /// Returns the fact that is true of both sequences. If the lengths differ, `make_unknown`
    /// supplies the length.
    pub fn generalize(&self, other: &Self, make_unknown: &dyn Fn() -> Sym) -> Self {
        // An empty sequence does not constrain the item shape, but may provide the dtype.
        let mut item = match (self.len, other.len) {
            (Sym::Known(0), _) => other.item.clone(),
            (_, Sym::Known(0)) => self.item.clone(),
            _ => self.item.generalize(&other.item, &|| Sym::VARIES),
        };
        // The unknown dtype is 0, so `max` prefers a known one.
        item.dtype = self.item.dtype.max(other.item.dtype);
        let len = if self.len == other.len { self.len } else { make_unknown() };
        Self { item, len, items: None, bytes: None }
    }
}

impl From<Sequence> for Fact {
    fn from(sequence: Sequence) -> Self {
        Self { contents: Contents::Sequence(Rc::new(sequence)), ..Self::default() }
    }
}

impl From<Optional> for Fact {
    fn from(optional: Optional) -> Self {
        Self { contents: Contents::Optional(Rc::new(optional)), ..Self::default() }
    }
}

impl Fact {
    /// Creates the fact of a map whose keys have the dtype `key`.
    pub fn new_map(key: i32, value: Self) -> Self {
        Self { contents: Contents::Map(key, Rc::new(value)), ..Self::default() }
    }

    /// Returns `false` for a nested container. No operator accepts a sequence of sequences, and
    /// tracking one could take unbounded time.
    fn can_be_item(&self) -> bool {
        self.sequence().is_none() && self.optional().is_none()
    }

    pub fn is_container(&self) -> bool {
        matches!(self.contents, Contents::Sequence(_) | Contents::Optional(_) | Contents::Map(..))
    }

    pub fn sequence(&self) -> Option<&Sequence> {
        match &self.contents {
            Contents::Sequence(sequence) => Some(sequence),
            _ => None,
        }
    }

    pub fn optional(&self) -> Option<&Optional> {
        match &self.contents {
            Contents::Optional(optional) => Some(optional),
            _ => None,
        }
    }
}
