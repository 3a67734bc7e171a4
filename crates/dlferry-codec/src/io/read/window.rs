//! Coalesces a run of small, consecutive reads, each of which would cost two system calls.
//!
//! The buffer belongs to the thread, so it needs no lock and does not grow with the file count.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use dlferry_bridge::Result;

/// The maximum length of a coalesced read, and of the gap before it.
const MAX_READ_LEN: usize = 8 << 10;
const WINDOW_LEN: usize = 64 << 10;
/// The number of consecutive reads after which the window is used.
const MIN_RUN_LEN: usize = 16;
/// An older window is read again. Its bytes are the original ones either way, but a caller that
/// pauses between reads gets the error for a modified file without delay.
const MAX_AGE: Duration = Duration::from_millis(1);

thread_local! {
    static WINDOW: RefCell<Window> = RefCell::default();
}

#[derive(Default)]
struct Window {
    /// The serial number of the file of the previous read, and the offset at which that ended.
    serial: usize,
    end: usize,
    run_len: usize,
    /// The offset of `bytes` and the time of their read, or `None` if they are not valid.
    origin: Option<(usize, Instant)>,
    bytes: Vec<u8>,
}

/// Fills `buffer` with the bytes at `offset` of the file `serial`, whose length is `file_len`.
/// `read_at` reads the file and checks that it is unchanged.
pub(super) fn read_coalesced(
    serial: usize,
    file_len: usize,
    offset: usize,
    buffer: &mut [u8],
    read_at: impl Fn(usize, &mut [u8]) -> Result<()>,
) -> Result<()> {
    if buffer.len() > MAX_READ_LEN {
        return read_at(offset, buffer);
    }
    let read_through_window = |window: &RefCell<Window>| {
        let window = &mut *window.borrow_mut();
        let end = offset + buffer.len();
        if serial != window.serial || !(window.end..=window.end + MAX_READ_LEN).contains(&offset) {
            (window.run_len, window.origin) = (0, None);
        }
        (window.serial, window.end) = (serial, end);
        if window.run_len < MIN_RUN_LEN {
            window.run_len += 1;
            return read_at(offset, buffer);
        }
        let start = match window.origin {
            Some((start, time))
                if end <= start + window.bytes.len() && time.elapsed() < MAX_AGE =>
            {
                start
            }
            _ => {
                window.origin = None;
                window.bytes.resize(WINDOW_LEN.min(file_len - offset), 0);
                read_at(offset, &mut window.bytes)?;
                window.origin = Some((offset, Instant::now()));
                offset
            }
        };
        buffer.copy_from_slice(&window.bytes[offset - start..end - start]);
        Ok(())
    };
    WINDOW.try_with(read_through_window).unwrap_or_else(|_| read_at(offset, buffer))
}
