//! Counts the Rust allocations of the current thread. ONNX Runtime's allocations are not counted.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

/// The global allocator that a test binary must install to use [`measure_allocations`].
pub struct CountingAllocator;

/// Allocation totals, including allocations that have been freed.
#[derive(Clone, Copy, Debug)]
pub struct AllocationTotals {
    /// The number of allocations.
    pub count: usize,
    /// The total size in bytes.
    pub bytes: usize,
}

thread_local!(static TOTALS: Cell<AllocationTotals> = const { Cell::new(AllocationTotals { count: 0, bytes: 0 }) });

fn record_allocation(layout: Layout) {
    let AllocationTotals { count, bytes } = TOTALS.get();
    TOTALS.set(AllocationTotals { count: count + 1, bytes: bytes.wrapping_add(layout.size()) });
}

// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout);
        // SAFETY: the caller upholds the `GlobalAlloc` contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        record_allocation(layout);
        // SAFETY: the caller upholds the `GlobalAlloc` contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller upholds the `GlobalAlloc` contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Calls `function`, and returns its result and its allocation totals.
pub fn measure_allocations<T>(function: impl FnOnce() -> T) -> (T, AllocationTotals) {
    let start = TOTALS.get();
    drop(std::hint::black_box(Box::new(0u8)));
    let before = TOTALS.get();
    assert_eq!(before.count, start.count + 1, "`CountingAllocator` is not the global allocator");
    let (result, after) = (function(), TOTALS.get());
    (
        result,
        AllocationTotals { count: after.count - before.count, bytes: after.bytes - before.bytes },
    )
}
