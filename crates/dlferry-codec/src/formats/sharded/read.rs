//! Reads a sharded checkpoint, and opens each shard on first use.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use dlferry_bridge::{CopyPolicy, Result, Value, ValueType, bail, error};
use once_cell::race::OnceBox;

use super::index::{self, Index};
use crate::{
    Format,
    formats::{
        contents::{Contents, Item, Metadata, TensorSource},
        pytorch, safetensors,
    },
    io::{DataFiles, FileSnapshot, Payload},
};

struct Shard {
    name: String,
    /// The names of the tensors that the index lists for this shard.
    listed_names: Vec<String>,
    /// The state of the file when the index was opened. Any other file at its path may belong to
    /// another checkpoint.
    snapshot: FileSnapshot,
    files: Arc<DataFiles>,
    opened: OnceBox<OpenShard>,
}

struct OpenShard {
    contents: Contents,
    /// The index in `contents` of each of the shard's listed names.
    listed_indices: Vec<usize>,
}

impl Shard {
    fn open(&self) -> Result<&OpenShard> {
        let open_shard = || {
            let file = self.files.open_matching_file(self.name.as_bytes(), Some(&self.snapshot))?;
            let is_pytorch = Format::of(&self.name).is_none() && pytorch::has_signature(&file)?;
            let read_file = if is_pytorch { pytorch::read_file } else { safetensors::read_file };
            let contents = read_file(file, &self.files)?;
            let indices: HashMap<_, _> =
                contents.items.iter().map(|item| &item.name).zip(0..).collect();
            let get_index = |name| {
                indices.get(name).copied().ok_or_else(|| {
                    error!(Name, "tensor {name:?} is missing, although the index lists it here")
                })
            };
            let listed_indices = self.listed_names.iter().map(get_index).collect::<Result<_>>()?;
            Result::<_>::Ok(Box::new(OpenShard { contents, listed_indices }))
        };
        let opened = self.opened.get_or_try_init(open_shard);
        opened.map_err(|error| error.context(format_args!("shard {:?}", self.name)))
    }
}

/// A tensor of a shard that may not be open yet.
struct ListedTensor {
    shard: Arc<Shard>,
    name_index: usize,
}

impl ListedTensor {
    fn open_source(&self) -> Result<&dyn TensorSource> {
        let OpenShard { contents, listed_indices } = self.shard.open()?;
        Ok(&*contents.items[listed_indices[self.name_index]].source)
    }
}

impl TensorSource for ListedTensor {
    fn value_type(&self) -> Result<ValueType> {
        self.open_source()?.value_type()
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        self.open_source()?.read(copy)
    }

    fn get_raw_payload(&self) -> Result<Option<Payload>> {
        self.open_source()?.get_raw_payload()
    }
}

/// Returns the tensors that the index lists, with a function that returns the complete contents.
pub(in crate::formats) fn read_file(file: Payload, files: &DataFiles) -> Result<Contents> {
    if file.len() > index::MAX_LEN {
        bail!(Limit, "an index of {} bytes exceeds the limit of 100 MB", file.len());
    }
    let Index { weight_map, metadata } = Index::parse(&file.read()?)?;
    let mut names_by_shard: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for (name, shard) in &weight_map {
        let normalized = shard.strip_prefix("./").filter(|rest| !rest.starts_with('/'));
        names_by_shard.entry(normalized.unwrap_or(shard)).or_default().push(name.clone());
    }
    let shared_files = Arc::new(files.clone());
    let mut shards = Vec::new();
    let mut items = Vec::new();
    for (name, listed_names) in names_by_shard {
        let snapshot = files.take_snapshot(name.as_bytes());
        let snapshot = snapshot.map_err(|error| error.context(format_args!("shard {name:?}")))?;
        let (name, files, opened) = (name.into(), shared_files.clone(), OnceBox::new());
        let shard = Arc::new(Shard { name, listed_names, snapshot, files, opened });
        items.extend(shard.listed_names.iter().enumerate().map(|(name_index, name)| {
            Item::new(name, ListedTensor { shard: shard.clone(), name_index })
        }));
        shards.push(shard);
    }
    if !files.is_lazy() {
        return merge_shards(&shards, metadata);
    }
    let listed = Contents::new(items, metadata.clone());
    let open_shards = Arc::new(move || merge_shards(&shards, metadata.clone()));
    Ok(Contents { open_shards: Some(open_shards), ..listed })
}

/// Returns every tensor of every shard, whether the index lists it or not, in shard order.
///
/// If several shards contain one name, the shard that the index names takes precedence, or else the
/// first.
fn merge_shards(shards: &[Arc<Shard>], metadata: Metadata) -> Result<Contents> {
    let mut checkpoint = Contents::new(Vec::new(), metadata);
    let mut used_names: HashSet<_> = shards.iter().flat_map(|shard| &shard.listed_names).collect();
    let mut headers = Vec::new();
    for shard in shards {
        let OpenShard { contents, .. } = shard.open()?;
        for item in &contents.items {
            if shard.listed_names.binary_search(&item.name).is_ok() || used_names.insert(&item.name)
            {
                checkpoint.items.push(item.clone());
            } else {
                checkpoint.duplicates.push((shard.name.clone(), item.clone()));
            }
        }
        headers.push((shard.name.clone(), contents.metadata.clone()));
    }
    index::merge_shard_metadata(&mut checkpoint.metadata, headers);
    Ok(checkpoint)
}
