//! The JSON index of a sharded checkpoint.
//!
//! [`Metadata`] maps strings to strings in every format and front end. The rest of an index is
//! therefore stored in it as JSON text, and restored when an index is written.

use std::collections::{BTreeMap, BTreeSet};

use dlferry_bridge::{Result, bail, error};
use serde_json::{Value as Json, from_str, json, value::RawValue};

use crate::formats::{contents::Metadata, detect};

/// The size limit of an index, which equals that of a safetensors header.
pub(crate) const MAX_LEN: usize = 100_000_000;
/// The number of bytes that [`Index::has_json_prefix`] examines.
pub(crate) const PREFIX_LEN: usize = 4096;

/// An integer that transformers writes. It needs no entry in [`JSON_KEYS`].
pub(crate) const TOTAL_PARAMETERS: &str = "total_parameters";
/// Reserved key: the list of metadata keys whose values are not strings in the index.
const JSON_KEYS: &str = "dlferry.json_keys";
/// Reserved key: the top-level entries of the index other than `metadata` and `weight_map`.
const INDEX_ENTRIES: &str = "dlferry.index_entries";
/// Reserved key: the header entries that differ between shards, by shard name.
const SHARD_METADATA: &str = "dlferry.shard_metadata";
/// The name in [`SHARD_METADATA`] for the values that took precedence.
const MERGED: &str = "merged";

/// Values stay unparsed, so numbers keep every digit and an unrelated file needs little memory.
type Object<'a> = BTreeMap<String, &'a RawValue>;

pub(crate) struct Index {
    /// The shard name of each tensor name.
    pub weight_map: BTreeMap<String, String>,
    pub metadata: Metadata,
}

impl Index {
    /// Returns true if `bytes` can be the start of a JSON object.
    pub fn has_json_prefix(bytes: &[u8]) -> bool {
        let (prefix, ..) = encoding_rs::UTF_8.decode(&bytes[..bytes.len().min(PREFIX_LEN)]);
        prefix.trim_start().chars().next().map_or(bytes.len() >= PREFIX_LEN, |first| first == '{')
    }

    /// Returns the shard names in `bytes`, or none if they are not an index.
    pub fn find_shard_names(bytes: &[u8]) -> Vec<String> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        // A search is much faster than a parse. The key may have a character written as an escape.
        if !text.contains("weight_map") && !text.contains("\\u00") {
            return Vec::new();
        }
        Self::parse(bytes).map_or(Vec::new(), |index| index.weight_map.into_values().collect())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let json: &RawValue =
            from_str(&text).map_err(|cause| {
                match detect::detect_foreign_format(bytes, "a checkpoint's index") {
                    Some(error) if !Self::has_json_prefix(bytes) => error,
                    _ => error!(Malformed, "the index is not valid JSON: {cause}"),
                }
            })?;
        let mut entries: Object<'_> = from_str(json.get()).unwrap_or_default();
        let weight_map = entries.remove("weight_map").and_then(|map| from_str(map.get()).ok());
        let Some(Json::Object(weight_map)) = weight_map else {
            bail!(WrongFormat, "expected a checkpoint index, but found no \"weight_map\" object");
        };
        let parse_entry = |(name, shard)| match shard {
            Json::String(shard) => Ok((name, shard)),
            _ => bail!(Malformed, "tensor {name:?}: expected a shard file name, got {shard}"),
        };
        let weight_map = weight_map.into_iter().map(parse_entry).collect::<Result<_>>()?;
        Ok(Self { weight_map, metadata: flatten_entries(entries) })
    }

    pub(super) fn to_text(&self, total_size: u64) -> String {
        let (strings, mut metadata) = split_metadata(&self.metadata);
        metadata.extend(quote_values(&strings));
        if let Some(record) = self.metadata.get(SHARD_METADATA) {
            metadata.insert(SHARD_METADATA.into(), json!(record).to_string());
        }
        metadata.insert("total_size".into(), total_size.to_string());
        let extra_entries: Object<'_> =
            from_str(get_text(&self.metadata, INDEX_ENTRIES)).unwrap_or_default();
        let mut entries: Metadata =
            extra_entries.into_iter().map(|(key, value)| (key, value.to_string())).collect();
        entries.insert("metadata".into(), format_object(metadata, "  "));
        entries.insert("weight_map".into(), format_object(quote_values(&self.weight_map), "  "));
        format_object(entries, "") + "\n"
    }
}

/// Converts the top-level `entries` of an index, without its `weight_map`, to string metadata.
fn flatten_entries(mut entries: Object<'_>) -> Metadata {
    let values: Object<'_> = match entries.remove("metadata").filter(|raw| raw.get() != "null") {
        Some(raw) => from_str(raw.get()).unwrap_or_else(|_| [("metadata".into(), raw)].into()),
        None => Object::new(),
    };
    let mut metadata = Metadata::new();
    let mut json_keys = Vec::new();
    for (key, value) in values {
        let text = match from_str(value.get()) {
            Ok(string) => string,
            // A save computes the total size.
            Err(_) if key == "total_size" => continue,
            Err(_) if is_parameter_count(&key, value.get()) => value.to_string(),
            Err(_) => {
                json_keys.push(key.clone());
                value.to_string()
            }
        };
        metadata.insert(key, text);
    }
    if !json_keys.is_empty() {
        metadata.insert(JSON_KEYS.into(), json!(json_keys).to_string());
    }
    if !entries.is_empty() {
        metadata.insert(INDEX_ENTRIES.into(), format_object(entries, ""));
    }
    metadata
}

/// Returns the entries that are strings in an index, and those that are JSON text. Neither has the
/// reserved keys.
fn split_metadata(metadata: &Metadata) -> (Metadata, Metadata) {
    let json_keys: BTreeSet<String> = from_str(get_text(metadata, JSON_KEYS)).unwrap_or_default();
    let mut entries = metadata.clone();
    entries.retain(|key, _| ![JSON_KEYS, INDEX_ENTRIES, SHARD_METADATA].contains(&key.as_str()));
    entries.into_iter().partition(|(key, value)| {
        let is_json = json_keys.contains(key) && from_str::<&RawValue>(value).is_ok();
        !is_json && !is_parameter_count(key, value)
    })
}

/// Merges the header metadata of each shard into the `metadata` of their index. The first value of
/// a key takes precedence. If a key has different values or types, [`SHARD_METADATA`] records all.
pub(super) fn merge_shard_metadata(metadata: &mut Metadata, headers: Vec<(String, Metadata)>) {
    let (_, json_values) = split_metadata(metadata);
    let mut conflicting_keys = BTreeSet::new();
    for (key, value) in headers.iter().flat_map(|(_, header)| header) {
        let merged_value = metadata.entry(key.clone()).or_insert_with(|| value.clone());
        if merged_value != value || json_values.contains_key(key) {
            conflicting_keys.insert(key.clone());
        }
    }
    if conflicting_keys.is_empty() {
        return;
    }
    let mut record = parse_shard_record(metadata);
    for (shard, mut header) in headers.into_iter().chain([(MERGED.into(), metadata.clone())]) {
        header.retain(|key, _| conflicting_keys.contains(key));
        record.entry(shard).or_default().extend(header);
    }
    metadata.insert(SHARD_METADATA.into(), json!(record).to_string());
}

/// Returns the header metadata for each of `shard_names`. A shard gets back the values that were
/// recorded for its name, or else for the first shard, unless the caller has since changed or
/// removed their keys.
pub(super) fn build_shard_metadata(metadata: &Metadata, shard_names: &[String]) -> Vec<Metadata> {
    let mut record = parse_shard_record(metadata);
    let merged = record.remove(MERGED).unwrap_or_default();
    for header in record.values_mut() {
        header.retain(|key, _| merged.contains_key(key) && merged.get(key) == metadata.get(key));
    }
    let (mut defaults, _) = split_metadata(metadata);
    defaults.extend(record.values().rev().flat_map(Metadata::clone));
    let build_header = |name| {
        defaults.clone().into_iter().chain(record.get(name).cloned().unwrap_or_default()).collect()
    };
    shard_names.iter().map(build_header).collect()
}

/// Sets `key` to `value`, and discards any value of `key` that was recorded for a shard.
pub(crate) fn override_metadata(metadata: &mut Metadata, key: &str, value: &str) {
    let mut record = parse_shard_record(metadata);
    if record.values_mut().filter_map(|header| header.remove(key)).count() > 0 {
        metadata.insert(SHARD_METADATA.into(), json!(record).to_string());
        if record.values().all(Metadata::is_empty) {
            metadata.remove(SHARD_METADATA);
        }
    }
    metadata.insert(key.into(), value.into());
}

fn parse_shard_record(metadata: &Metadata) -> BTreeMap<String, Metadata> {
    from_str(get_text(metadata, SHARD_METADATA)).unwrap_or_default()
}

fn is_parameter_count(key: &str, value: &str) -> bool {
    key == TOTAL_PARAMETERS && from_str::<u64>(value).is_ok()
}

fn get_text<'a>(metadata: &'a Metadata, key: &str) -> &'a str {
    metadata.get(key).map_or("", String::as_str)
}

fn quote_values(strings: &Metadata) -> Metadata {
    strings.iter().map(|(key, value)| (key.clone(), json!(value).to_string())).collect()
}

/// Formats an object whose values are JSON text, with one entry per line.
fn format_object(entries: BTreeMap<String, impl std::fmt::Display>, indent: &str) -> String {
    let lines = entries.iter().map(|(key, value)| format!("\n{indent}  {}: {value}", json!(key)));
    format!("{{{}\n{indent}}}", lines.collect::<Vec<_>>().join(","))
}
