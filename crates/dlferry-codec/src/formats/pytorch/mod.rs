//! The zip archive that `torch.save` writes: a pickle, and one member for each storage.
//!
//! [`pickle`] decodes the pickle to inert objects, and accepts only the names in [`globals`].
//! [`flatten`] turns those objects into named [`tensor`]s and metadata. Nothing is executed.

mod flatten;
mod globals;
mod pickle;
mod tensor;

use std::collections::HashMap;

use dlferry_bridge::{ByteOrder, Error, Result, bail, error};

use super::{
    archive::{Archive, Member},
    contents::Contents,
    detect::{self, ZIP_SIGNATURE},
};
use crate::{
    SaveOptions, Saved,
    io::{DataFiles, Payload, Target},
};

const FORMAT_NAME: &str = "a PyTorch checkpoint";
/// The size limit of the pickle, which equals that of a safetensors header.
const MAX_PICKLE_LEN: u64 = 100_000_000;

/// The suffix of a member's name that identifies another kind of archive, and that kind.
const OTHER_ARCHIVES: [(&str, &str); 5] = [
    ("/constants.pkl", "a TorchScript archive"),
    ("/archive_format", "a torch.export archive"),
    ("/.data/extern_modules", "a torch.package archive"),
    ("model.weights.h5", "a Keras archive"),
    (".npy", "a NumPy .npz file"),
];

/// The members under `data/`, by storage key, and the byte order of their elements.
struct Storages {
    members: HashMap<String, Member>,
    order: ByteOrder,
}

/// Returns true if `file` starts like a zip archive.
pub(super) fn has_signature(file: &Payload) -> Result<bool> {
    Ok(file.read_prefix(ZIP_SIGNATURE.len())? == ZIP_SIGNATURE)
}

pub(super) fn read_file(file: Payload, _: &DataFiles) -> Result<Contents> {
    if !has_signature(&file)? {
        let prefix = file.read_prefix(detect::SIGNATURE_LEN)?;
        return Err(detect::detect_foreign_format(&prefix, FORMAT_NAME)
            .unwrap_or_else(|| detect::make_signature_error(FORMAT_NAME, ZIP_SIGNATURE, &prefix)));
    }
    let archive = Archive::open(&file)?;
    let root = find_root_directory(&archive)?;
    // PyTorch also assumes little-endian elements if the byte order is not recorded.
    let mut storages = Storages { members: HashMap::new(), order: ByteOrder::Little };
    let mut pickle = Default::default();
    for (name, member) in archive.members {
        match name.strip_prefix(&root).unwrap_or_default() {
            "data.pkl" => pickle = read_record(&name, &member?)?,
            "byteorder" => storages.order = parse_byte_order(&read_record(&name, &member?)?)?,
            path => {
                if let Some(key) = path.strip_prefix("data/") {
                    storages.members.insert(key.into(), member?);
                }
            }
        }
    }
    flatten::flatten_pickle(&pickle::Pickle::parse(&pickle)?, &storages)
}

/// Returns the top-level directory that contains `data.pkl`, with its trailing slash.
fn find_root_directory(archive: &Archive) -> Result<String> {
    let names = archive.members.iter().map(|(name, _)| name);
    let is_root = |path: &&str| path.split_once('/').is_some_and(|(_, rest)| rest.is_empty());
    let root = names.clone().find_map(|name| name.strip_suffix("data.pkl").filter(is_root));
    let has_member = |suffix: &str| names.clone().any(|name| name.ends_with(suffix));
    match (OTHER_ARCHIVES.iter().find(|(suffix, _)| has_member(suffix)), root) {
        (Some((_, actual)), _) => Err(make_format_error(actual)),
        (None, Some(root)) => Ok(root.into()),
        (None, None) => Err(make_format_error(&format!(
            "a zip archive without data.pkl, whose first members are {:?}",
            Vec::from_iter(names.take(3))
        ))),
    }
}

fn make_format_error(actual: &str) -> Error {
    error!(WrongFormat, "the file is {actual}, not {FORMAT_NAME} from torch.save")
}

fn read_record(name: &str, member: &Member) -> Result<bytes::Bytes> {
    if member.len > MAX_PICKLE_LEN {
        bail!(Limit, "member {name:?} of {} bytes exceeds the limit of 100 MB", member.len);
    }
    member.to_payload()?.read()
}

fn parse_byte_order(record: &[u8]) -> Result<ByteOrder> {
    match record {
        b"little" => Ok(ByteOrder::Little),
        b"big" => Ok(ByteOrder::Big),
        _ => bail!(
            Malformed,
            "expected the byte order \"little\" or \"big\", found \"{}\"",
            record[..record.len().min(16)].escape_ascii()
        ),
    }
}

/// Always fails, since the format is only read.
pub(super) fn write_file(_: &Contents, target: &Target, _: &SaveOptions) -> Result<Saved> {
    let path = target.path().display();
    bail!(InvalidArgument, "{path}: PyTorch checkpoints are not written: use .safetensors")
}
