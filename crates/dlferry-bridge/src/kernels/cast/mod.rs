//! Converts contiguous elements to another dtype, one cache-sized block at a time.

pub(crate) mod floats;
mod steps;

use std::mem::MaybeUninit;

use smallvec::SmallVec;

use self::steps::Step;
use super::{Target, multiversion};
use crate::DType;

/// The maximum element count of a block. Its intermediate results stay in the first-level cache.
pub(crate) const BLOCK_LEN: usize = 1024;

/// Memory for one block of any real dtype.
#[repr(align(64))]
pub(crate) struct BlockBuffer(pub [MaybeUninit<u8>; BLOCK_LEN * 8]);

impl BlockBuffer {
    #[inline(always)]
    pub fn new() -> Self {
        Self([const { MaybeUninit::uninit() }; BLOCK_LEN * 8])
    }
}

/// The steps that convert one dtype to another.
pub(crate) struct Plan {
    source_width: usize,
    steps: SmallVec<[Step; 4]>,
}

impl Plan {
    /// Creates the plan for two numeric dtypes, of which at most one is complex.
    pub fn new(source: DType, target: DType) -> Self {
        let mut steps = SmallVec::new();
        let mut dtype = source;
        while dtype != target {
            let step = Step::new(dtype, target);
            dtype = step.target;
            steps.push(step);
        }
        Self { source_width: source.get_padded_bytes(), steps }
    }

    /// Converts a non-empty block of aligned, padded elements into the start of `target`, and
    /// returns the result. If the dtypes are equal, returns `source` and writes nothing.
    pub fn cast_block<'a>(&self, source: &'a [u8], target: &'a mut Target) -> &'a [u8] {
        run_steps(&self.steps, source.len() / self.source_width, source, target)
    }
}

fn run_steps<'a>(steps: &[Step], len: usize, source: &'a [u8], target: &'a mut Target) -> &'a [u8] {
    let Some((last_step, earlier_steps)) = steps.split_last() else { return source };
    let target = &mut target[..len * last_step.target.get_padded_bytes()];
    let mut buffer = BlockBuffer::new();
    last_step.run(run_steps(earlier_steps, len, source, &mut buffer.0), target)
}

multiversion! {
    fn check_bounds / check_bounds_portable(values: &[f32], bounds: [f32; 2], result: &mut bool) {
        let [low, high] = bounds;
        let mut outside_count = 0u32;
        for &value in values {
            outside_count += u32::from(!((value > low) & (value < high)));
        }
        *result = outside_count == 0;
    }
}

/// Returns `true` if every value of a block is strictly between the two `bounds`. NaN is not.
pub(crate) fn is_within_bounds(values: &[f32], bounds: [f32; 2]) -> bool {
    let mut result = false;
    check_bounds(values, bounds, &mut result);
    result
}
