//! The destination path of a save, and the type of file that exists there.

use std::{
    fmt,
    fs::{self, File, Metadata},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use dlferry_bridge::{Result, bail};

use crate::io::{get_parent_dir, paths::follow_links};

#[derive(Clone, Debug)]
pub(crate) struct Target {
    path: PathBuf,
    kind: Kind,
    pub observer: WriteObserver,
}

/// An optional function that receives the length of each write of a save.
#[derive(Clone, Default)]
pub(crate) struct WriteObserver(pub Option<Arc<dyn Fn(u64) + Send + Sync>>);

impl fmt::Debug for WriteObserver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteObserver").field(&self.0.is_some()).finish()
    }
}

#[derive(Clone, Debug)]
#[cfg_attr(not(unix), expect(dead_code, reason = "only Unix has owners and modes to keep"))]
enum Kind {
    New,
    /// A regular file, which is replaced.
    File(Metadata),
    /// A symbolic link to this regular file. The link is replaced, and the file is unchanged.
    Link(Metadata),
    /// A device, a pipe, an open descriptor or a link to one, which is written to directly.
    Stream,
}

impl Target {
    pub fn from_path(path: &Path) -> Result<Self> {
        if path.as_os_str().is_empty() {
            bail!(InvalidArgument, "the output path is empty: expected a file path");
        }
        let metadata = fs::metadata(path).ok();
        if path.file_name().is_none() || metadata.as_ref().is_some_and(Metadata::is_dir) {
            let path = path.display();
            bail!(InvalidArgument, "{path}: cannot replace a path that is not a regular file");
        }
        let kind = match metadata {
            _ if follow_links(path).any(|name| is_descriptor(&name)) => Kind::Stream,
            None => Kind::New,
            Some(metadata) if !metadata.is_file() => Kind::Stream,
            Some(metadata) if path.is_symlink() => Kind::Link(metadata),
            Some(metadata) => Kind::File(metadata),
        };
        Ok(Self { path: path.into(), kind, observer: WriteObserver::default() })
    }

    pub fn with_observer(self, observer: &WriteObserver) -> Self {
        Self { observer: observer.clone(), ..self }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn is_stream(&self) -> bool {
        matches!(self.kind, Kind::Stream)
    }

    /// Returns true if the save replaces a file, in which case a power failure could lose old data.
    pub fn needs_sync(&self) -> bool {
        matches!(self.kind, Kind::File(_) | Kind::Link(_))
    }

    /// Returns the directory for the temporary files of the save.
    pub fn get_staging_directory(&self) -> PathBuf {
        if self.is_stream() { std::env::temp_dir() } else { get_parent_dir(&self.path).into() }
    }

    /// Creates a file at `path` with the owner and permissions of the replaced file. If these
    /// cannot be preserved, the new file is accessible to fewer users, never to more.
    #[cfg(unix)]
    pub fn create_file(&self, path: &Path) -> io::Result<File> {
        use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
        let create = |mode| File::options().write(true).create_new(true).mode(mode).open(path);
        let (replaced, mode) = match &self.kind {
            Kind::New => return create(0o666),
            Kind::Stream => return create(0o600),
            Kind::File(replaced) => (replaced, replaced.mode()),
            // A link often points to a read-only blob in a cache, but the new file must be
            // writable.
            Kind::Link(replaced) => (replaced, replaced.mode() | 0o200),
        };
        let file = create(0o600)?;
        // Only root can change the owner, only a member can set the group, and some file systems
        // have neither owners nor permissions. The file then belongs to the current user.
        let keeps_group = fchown(&file, None, Some(replaced.gid())).is_ok();
        // If the group cannot be preserved, the new group gets at most the permissions of "other".
        let mode = if keeps_group { mode } else { (mode & !0o070) | (mode & (mode << 3) & 0o070) };
        // Without the access control list, the mode could grant access that the list denied.
        #[cfg(target_os = "linux")]
        let mode = if copy_acl(&self.path, &file, keeps_group) { mode } else { mode & 0o700 };
        let _ = file.set_permissions(fs::Permissions::from_mode(mode & 0o777));
        if matches!(self.kind, Kind::File(_)) {
            let _ = fchown(&file, Some(replaced.uid()), None);
        }
        Ok(file)
    }

    #[cfg(not(unix))]
    pub fn create_file(&self, path: &Path) -> io::Result<File> {
        File::create_new(path)
    }
}

/// Copies the access control list of `source` to `file`, replacing any inherited list. Returns
/// false if `source` has a list that cannot be copied.
#[cfg(target_os = "linux")]
fn copy_acl(source: &Path, file: &File, has_same_group: bool) -> bool {
    use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};
    const NAME: &str = "system.posix_acl_access";
    // This fails if there is no list to remove.
    let _ = fremovexattr(file, NAME);
    // The kernel limits an extended attribute to 64 KiB.
    let mut acl = vec![0; 64 << 10];
    let Ok(len) = getxattr(source, NAME, &mut acl[..]) else { return true };
    has_same_group && fsetxattr(file, NAME, &acl[..len], XattrFlags::empty()).is_ok()
}

/// Returns true if `name` refers to an open descriptor, as `/dev/stdout` does even when it is
/// redirected to a regular file.
fn is_descriptor(name: &Path) -> bool {
    get_parent_dir(name).canonicalize().is_ok_and(|parent| {
        parent == Path::new("/dev/fd") || (parent.starts_with("/proc") && parent.ends_with("fd"))
    })
}
