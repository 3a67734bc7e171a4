//! The configuration entries of one run.
#![allow(unsafe_code)]

use dlferry_bridge::{Device, Result};

use crate::{
    api::{call, get, get_code, sys, to_c_string},
    cancellation::CallScope,
    device::memory_info,
};

/// Lists the arenas that release their unused memory after the run, such as `cpu:0;gpu:0`.
const SHRINK_KEY: &str = "memory.enable_memory_arena_shrinkage";
/// Would let a run return while a device still reads its inputs and writes its outputs.
const NO_SYNCHRONIZATION_KEY: &str = "disable_synchronize_execution_providers";

/// Adds `entries` to the run options of `call`.
#[cold]
pub(super) fn add_entries(call: &mut CallScope, entries: &[(String, String)]) -> Result<()> {
    let options = call.take_run_options();
    for (key, value) in entries.iter().filter(|(key, _)| key != NO_SYNCHRONIZATION_KEY) {
        let (c_key, c_value) = (to_c_string(key)?, to_c_string(value)?);
        // SAFETY: no run is using the options, and ONNX Runtime copies the strings.
        unsafe { call!(AddRunConfigEntry(options, c_key.as_ptr(), c_value.as_ptr())) }
            .map_err(|error| error.context(format_args!("run configuration key {key:?}")))?;
    }
    Ok(())
}

/// Removes the CPU from the arenas to shrink if `session` has no CPU arena, for which ONNX Runtime
/// would reject the run. Returns `true` if it did, in which case the memory pool must shrink.
///
/// # Safety
/// `session` must be valid.
#[cold]
pub(crate) unsafe fn take_pool_shrinkage(
    session: *const sys::OrtSession,
    entries: &mut [(String, String)],
) -> Result<bool> {
    let Some((_, arenas)) = entries.iter_mut().rfind(|(key, _)| key == SHRINK_KEY) else {
        return Ok(false);
    };
    // SAFETY: the session is valid, and the allocator owns its memory info.
    let allocator_type = unsafe {
        let allocator = memory_info::create_allocator(session, Device::CPU)?;
        get_code!(MemoryInfoGetType(get!(AllocatorGetInfo(allocator.ptr()))?))?
    };
    let (cpu_arenas, other_arenas): (Vec<_>, Vec<_>) =
        arenas.split(';').partition(|arena| matches!(*arena, "cpu" | "cpu:0"));
    if cpu_arenas.is_empty() || allocator_type == sys::OrtAllocatorType::OrtArenaAllocator as i32 {
        return Ok(false);
    }
    *arenas = other_arenas.join(";");
    Ok(true)
}
