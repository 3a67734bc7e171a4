//! File access: positional reads, memory mappings and atomic replacement.
//!
//! A *manifest* is a model or a checkpoint index. It *references* its *data files*, which for an
//! index are the shards.

pub(crate) mod atomic;
pub(crate) mod location;
mod mmap;
pub(crate) mod paths;
pub(crate) mod read;

pub(crate) use atomic::{
    commit::{DataFile, commit_files},
    references::check_overwrite,
    staged::StagedFile,
    target::{Target, WriteObserver},
};
pub(crate) use location::encode_location;
pub(crate) use mmap::mapping::{Mapping, SMALL_FILE_LEN};
pub(crate) use paths::get_parent_dir;
pub(crate) use read::{
    cursor::{MessageCursor, PayloadReader},
    external::{DataFiles, get_external_data_value},
    input::FileSnapshot,
    payload::{LARGE_PAYLOAD, Payload, ReadMode, encode_payload},
};
