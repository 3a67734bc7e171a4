//! The zip comment, which stores the metadata and the encoding of member names. NumPy ignores it.
//!
//! Metadata that exceeds the comment's size limit is stored as JSON in a uint8 array, which the
//! comment names.

use dlferry_bridge::{CopyPolicy, Result, Tensor, Value, error};
use serde_json::{Value as Json, json};

use crate::formats::contents::{Contents, Item};

/// The comment that earlier releases wrote for escaped names without metadata.
const LEGACY_COMMENT: &[u8] = b"dlferry: member names are percent-encoded";
/// Zip stores the comment's length in 16 bits.
const MAX_LEN: usize = u16::MAX as usize;

/// The encoding of tensor names as member names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum NameEncoding {
    Verbatim,
    Percent,
}

pub(super) struct Comment {
    pub names: NameEncoding,
    /// The comment's `dlferry` object, or null if another program wrote the comment.
    fields: Json,
}

impl Comment {
    pub fn parse(text: &[u8]) -> Self {
        let fields = serde_json::from_slice::<Json>(text).unwrap_or_default()["dlferry"].clone();
        let is_escaped = text == LEGACY_COMMENT || fields["percent_encoded"] == true;
        let names = if is_escaped { NameEncoding::Percent } else { NameEncoding::Verbatim };
        Self { names, fields }
    }

    /// Combines the archive's `items` with its metadata.
    pub fn build_contents(self, mut items: Vec<Item>) -> Result<Contents> {
        let is_metadata = |item: &Item| self.fields["metadata_member"] == item.name;
        let Some(index) = items.iter().position(is_metadata) else {
            let metadata = serde_json::from_value(self.fields["metadata"].clone());
            return Ok(Contents::new(items, metadata.unwrap_or_default()));
        };
        let member = items.remove(index);
        let text = member.source.read(CopyPolicy::IfNeeded)?.into_tensor()?;
        let metadata = serde_json::from_slice(text.as_bytes()?).map_err(|cause| {
            error!(Malformed, "member {:?}: expected JSON metadata: {cause}", member.name)
        })?;
        Ok(Contents::new(items, metadata))
    }
}

/// Returns the comment for `contents`, and the extra member if the metadata needs one.
pub(super) fn encode_comment(
    contents: &Contents,
    names: NameEncoding,
) -> Result<(String, Option<Item>)> {
    let is_escaped = names == NameEncoding::Percent;
    if !is_escaped && contents.metadata.is_empty() {
        return Ok((String::new(), None));
    }
    let format_comment = |key: &str, value: Json| {
        json!({"dlferry": {"percent_encoded": is_escaped, key: value}}).to_string()
    };
    let comment = format_comment("metadata", json!(contents.metadata));
    if comment.len() <= MAX_LEN {
        return Ok((comment, None));
    }
    let mut name = String::from("__metadata__");
    while contents.items.iter().any(|item| item.name == name) {
        name.push('_');
    }
    let text = json!(contents.metadata).to_string().into_bytes();
    let shape = [text.len() as i64];
    let member = Item::new(&name, Value::from(Tensor::from_vec(text, &shape)?));
    Ok((format_comment("metadata_member", json!(name)), Some(member)))
}
