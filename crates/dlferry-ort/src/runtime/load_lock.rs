//! Serializes the loading of ONNX Runtime and its plugins.
//!
//! A fork cannot wait for a load, which may take minutes and spawns subprocesses. A child that is
//! forked during a load has a partly initialized library, so it returns an error where a mutex
//! would deadlock.

use std::{thread, time::Duration};

use dlferry_bridge::{
    Result, bail,
    internal::{Process, StaticLock},
};

/// The process whose thread holds the lock.
static HOLDER: StaticLock<Option<Process>> = StaticLock::new(None);

/// Releases the lock on drop.
pub(super) struct LoadLock(());

impl LoadLock {
    pub fn acquire() -> Result<Self> {
        loop {
            let mut holder = HOLDER.lock();
            match *holder {
                None => {
                    *holder = Some(Process::current());
                    return Ok(Self(()));
                }
                Some(process) if process.is_current() => drop(holder),
                Some(_) => bail!(
                    Runtime,
                    "this process was forked while another thread was loading ONNX Runtime or a \
                     plugin: fork before or after that load"
                ),
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for LoadLock {
    fn drop(&mut self) {
        *HOLDER.lock() = None;
    }
}
