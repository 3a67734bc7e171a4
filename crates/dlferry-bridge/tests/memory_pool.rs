//! Tests of the memory pool. They form one `#[test]` in a process of its own, because the pool is
//! global and a concurrent thread could map an address that a check expects to be unmapped.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

use dlferry_bridge::{
    DType, Tensor,
    internal::{Block, PoolHandle},
};

const MIB: usize = 1 << 20;

fn is_mapped(address: *const u8) -> bool {
    unsafe { libc::msync(address.cast_mut().cast(), 1, libc::MS_ASYNC) == 0 }
}

/// Returns how many of the `mib_count` MiB at `start` are still mapped.
fn count_mapped_mib(start: *const u8, mib_count: usize) -> usize {
    (0..mib_count).filter(|index| is_mapped(start.wrapping_add(index * MIB))).count()
}

/// Performs a run that allocates and frees one block of `mib_count` MiB. Returns the block's
/// address.
fn simulate_run(pool_handle: &PoolHandle, mib_count: usize) -> *const u8 {
    let _run = pool_handle.start_run();
    Block::new(mib_count * MIB).unwrap().as_ptr()
}

#[test]
fn pool_retains_only_reserved_memory_for_reuse() {
    assert!(Block::new(MIB).is_none(), "the pool must be disabled without a `PoolHandle`");
    check_reuse_across_sizes_and_tensors();
    check_repeated_runs_stop_missing();
    check_retained_block_maps_only_its_range();
    check_reservation_expires_after_two_windows();
    check_unreserved_memory_is_unmapped();
    check_small_run_does_not_reserve_concurrent_peak();
}

fn check_reuse_across_sizes_and_tensors() {
    let make_zeros = || Tensor::zeros(DType::UINT8, &[30 << 20]).unwrap();
    let (source, pool_handle) = (make_zeros(), PoolHandle::new());
    let start = simulate_run(&pool_handle, 64);
    let is_inside = |address: *const u8| (start..start.wrapping_add(64 * MIB)).contains(&address);
    let blocks = [8, 16, 40].map(|mib_count| Block::new(mib_count * MIB).unwrap());
    assert!(blocks.iter().all(|block| is_inside(block.as_ptr())));
    drop(blocks);
    assert_eq!(simulate_run(&pool_handle, 64), start);

    let mut copy = source.deep_copy().unwrap();
    assert!(is_inside(copy.data_ptr().cast()));
    copy.as_bytes_mut().unwrap().fill(7);
    drop(copy);
    assert!(make_zeros().as_bytes().unwrap() == vec![0; 30 << 20]);
}

/// Simulates a random network in each run: every layer allocates a block, and up to three stay
/// live.
fn check_repeated_runs_stop_missing() {
    for seed in 0..200 {
        let pool_handle = PoolHandle::new();
        let count_fresh_blocks = || {
            let (_run, mut random) = (pool_handle.start_run(), fastrand::Rng::with_seed(seed));
            let (mut live_blocks, mut fresh_count) = (Vec::new(), 0);
            for _ in 0..50 {
                let block = Block::new((random.usize(3..7) * MIB / 4) << random.u32(0..5)).unwrap();
                fresh_count += usize::from(block.is_fresh());
                live_blocks.push(block);
                while live_blocks.len() > random.usize(1..4) {
                    live_blocks.swap_remove(random.usize(..live_blocks.len()));
                }
            }
            fresh_count
        };
        let counts: Vec<usize> = (0..12).map(|_| count_fresh_blocks()).collect();
        assert!(counts[0] > 0 && counts[8..] == [0; 4], "{seed}: {counts:?}");
    }
}

fn check_retained_block_maps_only_its_range() {
    let pool_handle = PoolHandle::new();
    let start = simulate_run(&pool_handle, 64);
    let retained = Block::new(MIB).unwrap();
    assert_eq!(count_mapped_mib(start, 64), 64);
    drop(pool_handle);
    assert!(count_mapped_mib(start, 64) == 1 && is_mapped(retained.as_ptr()));
    drop(retained);
    assert_eq!(count_mapped_mib(start, 64), 0);
}

fn check_reservation_expires_after_two_windows() {
    let (pool_handle, other_handle) = (PoolHandle::new(), PoolHandle::new());
    let start = simulate_run(&pool_handle, 64);
    for _ in 0..100 {
        simulate_run(&other_handle, 1);
    }
    for _ in 0..16 {
        simulate_run(&pool_handle, 1);
    }
    assert_eq!(count_mapped_mib(start, 64), 64);
    for _ in 0..16 {
        simulate_run(&pool_handle, 1);
    }
    assert!(count_mapped_mib(start, 64) <= 4);
}

fn check_unreserved_memory_is_unmapped() {
    let pool_handle = PoolHandle::new();
    let start = Block::new(64 * MIB).unwrap().as_ptr();
    assert!(count_mapped_mib(start, 64) <= 4);
    let single_run = pool_handle.start_single_run();
    let start = Block::new(64 * MIB).unwrap().as_ptr();
    assert_eq!(count_mapped_mib(start, 64), 64);
    drop(single_run);
    assert!(count_mapped_mib(start, 64) <= 4);
}

fn check_small_run_does_not_reserve_concurrent_peak() {
    let (small, large) = (PoolHandle::new(), PoolHandle::new());
    let small_run = small.start_run();
    let start = std::thread::scope(|scope| {
        scope.spawn(|| simulate_run(&large, 64).expose_provenance()).join()
    });
    let start = std::ptr::with_exposed_provenance(start.unwrap());
    drop(small_run);
    assert_eq!(count_mapped_mib(start, 64), 64);
    drop(large);
    assert!(count_mapped_mib(start, 64) <= 4);
}
