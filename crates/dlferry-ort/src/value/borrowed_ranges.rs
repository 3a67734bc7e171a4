//! The address ranges that one run borrows. ONNX Runtime may return any of them as an output, and
//! no range may be passed both for reading and for writing.

use std::ffi::c_void;

use dlferry_bridge::{Device, Tensor};
use smallvec::SmallVec;

/// The address range of one input or output buffer.
pub(crate) struct BorrowedRange {
    start: usize,
    end: usize,
    /// The maximum `end` of this range and all preceding ranges, after sorting.
    max_end: usize,
    kind: RangeKind,
}

enum RangeKind {
    Tensor(Tensor),
    View,
    /// The buffer for the graph output at this index.
    Buffer(usize),
}

impl BorrowedRange {
    /// Returns the tensor that can keep the memory alive after the run, if the input is a tensor.
    pub fn tensor(&self) -> Option<&Tensor> {
        if let RangeKind::Tensor(tensor) = &self.kind { Some(tensor) } else { None }
    }
}

/// The borrowed ranges of one run. Call [`sort_ranges`](Self::sort_ranges) after the last
/// insertion and before a lookup.
#[derive(Default)]
pub(crate) struct BorrowedRanges(SmallVec<[BorrowedRange; 3]>);

/// Returns the length of a tensor's address range. An opaque handle, as in WebGPU, overlaps only
/// itself.
#[inline]
pub(crate) fn get_extent(device: Device, nbytes: usize) -> usize {
    if device.has_addresses() { nbytes } else { nbytes.min(1) }
}

impl BorrowedRanges {
    #[inline]
    pub fn reserve_ranges(&mut self, count: usize) {
        self.0.reserve(count);
    }

    #[inline]
    pub fn add_tensor(&mut self, tensor: Tensor) {
        self.add_range(
            tensor.data_ptr(),
            get_extent(tensor.device(), tensor.nbytes()),
            RangeKind::Tensor(tensor),
        );
    }

    pub fn add_view(&mut self, data: *const c_void, nbytes: usize) {
        self.add_range(data, nbytes, RangeKind::View);
    }

    pub fn add_buffer(&mut self, data: *const c_void, nbytes: usize, output: usize) {
        self.add_range(data, nbytes, RangeKind::Buffer(output));
    }

    #[inline]
    fn add_range(&mut self, data: *const c_void, nbytes: usize, kind: RangeKind) {
        if nbytes > 0 {
            let (start, end) = (data.addr(), data.addr() + nbytes);
            self.0.push(BorrowedRange { start, end, max_end: end, kind });
        }
    }

    #[inline]
    pub fn sort_ranges(&mut self) {
        self.0.sort_unstable_by_key(|range| range.start);
        let mut max_end = 0;
        for range in &mut self.0 {
            max_end = max_end.max(range.end);
            range.max_end = max_end;
        }
    }

    /// Returns the ranges that overlap the `nbytes` bytes at `data`. The search runs backwards from
    /// the last range that starts before their end, until `max_end` excludes all earlier ranges.
    #[inline]
    pub fn find_overlapping_ranges(
        &self,
        data: *const c_void,
        nbytes: usize,
    ) -> impl Iterator<Item = &BorrowedRange> {
        let (start, end) = (data.addr(), data.addr() + nbytes);
        let candidates = &self.0[..self.0.partition_point(|range| range.start < end)];
        let reachable = candidates.iter().rev().take_while(move |range| range.max_end > start);
        reachable.filter(move |range| range.end > start)
    }

    /// Returns the index of an output whose buffer overlaps another range.
    pub fn find_overlapping_output(&self) -> Option<usize> {
        for (index, range) in self.0.iter().enumerate() {
            let RangeKind::Buffer(output) = range.kind else { continue };
            let overlaps_earlier = index > 0 && self.0[index - 1].max_end > range.start;
            let overlaps_later = self.0.get(index + 1).is_some_and(|next| next.start < range.end);
            if overlaps_earlier || overlaps_later {
                return Some(output);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::without_provenance;

    use super::*;

    fn make_ranges(views: &[(usize, usize)], buffer: (usize, usize)) -> BorrowedRanges {
        let mut borrowed_ranges = BorrowedRanges::default();
        borrowed_ranges.add_buffer(without_provenance(buffer.0), buffer.1, 7);
        views.iter().for_each(|&(start, nbytes)| {
            borrowed_ranges.add_view(without_provenance(start), nbytes)
        });
        borrowed_ranges.sort_ranges();
        borrowed_ranges
    }

    #[test]
    fn find_overlapping_ranges_finds_long_range_before_short_ranges() {
        let borrowed_ranges = make_ranges(&[(120, 5), (100, 100), (110, 5)], (300, 10));
        let find_starts = |start, nbytes| -> Vec<usize> {
            borrowed_ranges
                .find_overlapping_ranges(without_provenance(start), nbytes)
                .map(|range| range.start)
                .collect()
        };
        assert_eq!([find_starts(150, 1), find_starts(114, 7)], [vec![100], vec![120, 110, 100]]);
        assert_eq!([find_starts(200, 100), find_starts(90, 10)], [[0; 0]; 2]);
    }

    #[test]
    fn find_overlapping_output_ignores_adjacent_ranges() {
        let find_overlap =
            |buffer| make_ranges(&[(100, 100), (110, 5)], buffer).find_overlapping_output();
        assert_eq!([(90, 10), (200, 10), (150, 0)].map(find_overlap), [None; 3]);
        assert_eq!([(90, 11), (199, 10), (150, 1), (50, 500)].map(find_overlap), [Some(7); 4]);
    }
}
