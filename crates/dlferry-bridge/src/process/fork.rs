//! Keeps dlferry usable in a forked child, which has only the thread that forked.
//!
//! A lock that another thread held during the fork would stay locked in the child forever. A
//! `pthread_atfork` handler therefore acquires every [`StaticLock`] before a fork, and both parent
//! and child release them afterwards. The child's handler also closes every [`UninheritedFile`] and
//! increments a fork count, which [`Process`] uses to detect inherited objects.
//!
//! Every lock that a child could need must be a [`StaticLock`] or a [`ForkSafeMutex`], and lazily
//! initialized values must not use a lock.
#![allow(unsafe_code)]

use std::{
    any::Any,
    cell::RefCell,
    fs::File,
    io,
    ops::{Deref, DerefMut},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

static FORK_COUNT: AtomicUsize = AtomicUsize::new(0);
/// Every [`StaticLock`] that has been used.
static LOCKS: Mutex<Vec<&'static dyn Lockable>> = Mutex::new(Vec::new());

thread_local! {
    /// The guards that the forking thread holds for the duration of a fork.
    static HELD_GUARDS: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
}

/// Identifies this process among its ancestors: a forked child gets another value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(usize);

impl Process {
    /// Returns the identifier of the calling process.
    #[inline]
    pub fn current() -> Self {
        install_fork_handlers();
        Self(FORK_COUNT.load(Ordering::Relaxed))
    }

    /// Returns `true` if the caller is the identified process, and not a forked child of it.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORK_COUNT.load(Ordering::Relaxed)
    }
}

/// A mutex for a `static`. A fork waits until no thread holds it, so it is unlocked in the child.
///
/// Hold the lock briefly, never together with another `StaticLock`, and never across user code.
pub struct StaticLock<T> {
    mutex: Mutex<T>,
    is_registered: AtomicBool,
}

impl<T: Send + 'static> StaticLock<T> {
    /// Creates an unlocked mutex that contains `value`.
    pub const fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), is_registered: AtomicBool::new(false) }
    }

    /// Acquires the lock, blocking until it is available. Poisoning is ignored.
    #[inline]
    pub fn lock(&'static self) -> MutexGuard<'static, T> {
        if !self.is_registered.load(Ordering::Acquire) {
            self.register_lock();
        }
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn register_lock(&'static self) {
        install_fork_handlers();
        let mut locks = LOCKS.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.is_registered.swap(true, Ordering::Release) {
            locks.push(self);
        }
    }
}

/// A mutex for a non-static object that is unlocked in a forked child. All instances are serialized
/// by one [`StaticLock`], whose rules therefore apply.
#[derive(Default)]
pub struct ForkSafeMutex<T>(Mutex<T>);

/// The guard of a [`ForkSafeMutex`]. Its fields are dropped in order, so the value is unlocked
/// before a fork can proceed.
pub struct ForkSafeGuard<'a, T> {
    value: MutexGuard<'a, T>,
    _global_guard: MutexGuard<'static, ()>,
}

impl<T> ForkSafeMutex<T> {
    /// Creates an unlocked mutex that contains `value`.
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    /// Acquires the lock, blocking until it is available. Poisoning is ignored.
    pub fn lock(&self) -> ForkSafeGuard<'_, T> {
        static GLOBAL_LOCK: StaticLock<()> = StaticLock::new(());
        let _global_guard = GLOBAL_LOCK.lock();
        ForkSafeGuard {
            value: self.0.lock().unwrap_or_else(PoisonError::into_inner),
            _global_guard,
        }
    }
}

impl<T> Deref for ForkSafeGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ForkSafeGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// Every open [`UninheritedFile`].
static UNINHERITED_FILES: StaticLock<Vec<Arc<File>>> = StaticLock::new(Vec::new());

/// A file that a forked child closes immediately. Do not keep one open across user code: if that
/// code forks, the child would continue to use the closed descriptor.
pub struct UninheritedFile(Option<Arc<File>>);

impl UninheritedFile {
    /// Calls `open` and registers the file, blocking forks between the two steps.
    pub fn open(open: impl FnOnce() -> io::Result<File>) -> io::Result<Self> {
        let mut files = UNINHERITED_FILES.lock();
        let file = Arc::new(open()?);
        files.push(file.clone());
        Ok(Self(Some(file)))
    }
}

impl Deref for UninheritedFile {
    type Target = File;

    fn deref(&self) -> &File {
        self.0.as_ref().expect("only `drop` takes the file")
    }
}

impl Drop for UninheritedFile {
    fn drop(&mut self) {
        let mut files = UNINHERITED_FILES.lock();
        if let Some(file) = self.0.take() {
            files.retain(|other| !Arc::ptr_eq(other, &file));
        }
    }
}

/// A type-erased [`StaticLock`].
trait Lockable: Sync {
    #[cfg_attr(not(unix), expect(dead_code, reason = "only Unix forks"))]
    fn acquire_guard(&'static self) -> Box<dyn Any>;
}

impl<T: Send + 'static> Lockable for StaticLock<T> {
    fn acquire_guard(&'static self) -> Box<dyn Any> {
        Box::new(self.lock())
    }
}

/// Does nothing, since only Unix forks.
#[cfg(not(unix))]
pub fn install_fork_handlers() {}

/// Installs the fork handlers, which the first use of a lock also does. A fork that is already in
/// progress runs without them, so call this early, when no thread can be forking.
#[cfg(unix)]
#[inline]
pub fn install_fork_handlers() {
    extern "C" fn acquire_locks() {
        let _ = HELD_GUARDS.try_with(|guards| {
            let locks = LOCKS.lock().unwrap_or_else(PoisonError::into_inner);
            let mut guards = guards.borrow_mut();
            guards.extend(locks.iter().map(|lock| lock.acquire_guard()));
            guards.push(Box::new(locks));
        });
    }

    extern "C" fn release_locks() {
        let _ = HELD_GUARDS.try_with(RefCell::take);
    }

    extern "C" fn reset_child_state() {
        FORK_COUNT.fetch_add(1, Ordering::Relaxed);
        release_locks();
        if let Ok(mut files) = UNINHERITED_FILES.mutex.try_lock() {
            for file in files.drain(..) {
                // SAFETY: the file's other owner is a thread that does not exist in the child, so
                // nothing else uses or closes the descriptor.
                unsafe { libc::close(std::os::fd::AsRawFd::as_raw_fd(&*file)) };
            }
        }
    }

    // A `Once` would itself stay locked in a child that was forked while it ran.
    static IS_INSTALLED: AtomicBool = AtomicBool::new(false);
    if !IS_INSTALLED.load(Ordering::Relaxed) && !IS_INSTALLED.swap(true, Ordering::Relaxed) {
        // SAFETY: the handlers take no argument and do not unwind.
        unsafe {
            libc::pthread_atfork(Some(acquire_locks), Some(release_locks), Some(reset_child_state))
        };
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::{sync::mpsc, thread, time::Duration};

    use super::*;

    #[test]
    fn static_lock_is_unlocked_in_forked_child() {
        static LOCK: StaticLock<u8> = StaticLock::new(0);
        let parent = Process::current();
        let (sender, receiver) = mpsc::channel();
        let locking_thread = thread::spawn(move || {
            let mut value = LOCK.lock();
            sender.send(()).unwrap();
            thread::sleep(Duration::from_millis(100));
            *value = 7;
        });
        receiver.recv().unwrap();
        let mut status = 0;
        // SAFETY: the child only tries a lock and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let is_unlocked = LOCK.mutex.try_lock().is_ok_and(|value| *value == 7);
                libc::_exit(if is_unlocked && !parent.is_current() { 42 } else { 1 });
            }
            libc::waitpid(child, &mut status, 0);
        }
        locking_thread.join().unwrap();
        assert!(libc::WEXITSTATUS(status) == 42 && parent.is_current());
    }
}
