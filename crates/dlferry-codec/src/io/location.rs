//! Locations: the relative paths by which a manifest references a data file or a shard.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
};

use dlferry_bridge::{Result, bail};

/// Returns the location of the file `name` in the manifest's directory.
pub(crate) fn encode_location(name: &Path) -> Vec<u8> {
    name.as_os_str().as_encoded_bytes().to_vec()
}

/// Resolves `location` relative to `directory`, and rejects a location outside that directory.
/// Symbolic links are not checked here.
///
/// On Unix, onnx and ONNX Runtime treat a backslash as part of a file name. If no such file exists,
/// the location is assumed to come from Windows, and a backslash is a separator.
pub(super) fn resolve_location(directory: &Path, location: &[u8]) -> Result<PathBuf> {
    if cfg!(unix)
        && location.contains(&b'\\')
        && let Ok(literal) = parse_relative_path(location, b"/")
        && directory.join(&literal).exists()
    {
        return Ok(directory.join(literal));
    }
    Ok(directory.join(parse_relative_path(location, b"/\\")?))
}

/// Resolves `location` even if [`resolve_location`] rejects it, since another reader may accept it.
pub(super) fn resolve_unchecked_location(directory: &Path, location: &[u8]) -> PathBuf {
    resolve_location(directory, location)
        .unwrap_or_else(|_| directory.join(&*String::from_utf8_lossy(location)))
}

fn parse_relative_path(location: &[u8], separators: &[u8]) -> Result<PathBuf> {
    let is_absolute = match location {
        [first, ..] if separators.contains(first) => true,
        [drive, b':', rest @ ..] if drive.is_ascii_alphabetic() => {
            cfg!(windows) || (separators.contains(&b'\\') && rest.starts_with(b"\\"))
        }
        _ => false,
    };
    if is_absolute {
        bail!(ExternalData, "an absolute location is not allowed: expected a relative path");
    }
    let mut path = PathBuf::new();
    for component in location.split(|byte| separators.contains(byte)) {
        match component {
            b"" | b"." => {}
            b".." if path.pop() => {}
            b".." => bail!(
                ExternalData,
                "the location is outside the model's directory: expected a path inside that directory"
            ),
            // Pushing a name with a drive would replace the whole path.
            _ if cfg!(windows) && component.contains(&b':') => {
                bail!(ExternalData, "a location cannot contain a colon on Windows")
            }
            #[cfg(unix)]
            name => path.push(<OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(name)),
            #[cfg(not(unix))]
            name => path.push(OsStr::new(&*String::from_utf8_lossy(name))),
        }
    }
    Ok(path)
}
