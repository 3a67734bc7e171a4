//! A set of address ranges that merges adjacent ranges.

use super::pages::HUGE_PAGE;
use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

pub(super) struct RangeSet {
    /// Maps each range's start to its end.
    by_start: BTreeMap<usize, usize>,
    /// Each range's length and start.
    by_len: BTreeSet<(usize, usize)>,
    total_bytes: usize,
}

impl RangeSet {
    pub const fn new() -> Self {
        Self { by_start: BTreeMap::new(), by_len: BTreeSet::new(), total_bytes: 0 }
    }

    pub fn total_bytes(&self) -> usize {
        self.total_bytes
    }

    /// Inserts a range that overlaps no range in the set, and merges it with adjacent ones.
    pub fn insert(&mut self, Range { mut start, mut end }: Range<usize>) {
        if let Some((&previous_start, &adjacent_end)) = self.by_start.range(..start).next_back()
            && adjacent_end == start
        {
            self.remove_entry(previous_start..start);
            start = previous_start;
        }
        if let Some(&adjacent_end) = self.by_start.get(&end) {
            self.remove_entry(end..adjacent_end);
            end = adjacent_end;
        }
        self.add_entry(start..end);
    }

    /// Removes `len` bytes from the smallest range that is long enough, and returns their start.
    ///
    /// The bytes come from the top of the range. Linux creates each new mapping below the previous
    /// one, so already faulted pages are at the top, and the remainder can merge with the next
    /// mapping.
    pub fn take_bytes(&mut self, len: usize) -> Option<usize> {
        let &(range_len, start) = self.by_len.range((len, 0)..).next()?;
        let block_start = start + range_len - len;
        self.remove_entry(start..start + range_len);
        self.add_entry(start..block_start);
        Some(block_start)
    }

    /// Removes and returns ranges until at most `limit` bytes remain. Short ranges are removed
    /// first, since they serve the fewest requests, but those shorter than `min_len` are kept.
    #[inline]
    pub fn shrink_to(&mut self, limit: usize, min_len: usize) -> Vec<Range<usize>> {
        let mut removed = Vec::new();
        while self.total_bytes > limit
            && let Some(&(len, start)) = self.by_len.range((min_len, 0)..).next()
        {
            let end = start + len;
            let split_address =
                (start + (self.total_bytes - limit)).next_multiple_of(HUGE_PAGE).min(end);
            self.remove_entry(start..end);
            self.add_entry(split_address..end);
            removed.push(start..split_address);
        }
        removed
    }

    fn add_entry(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.end);
            self.by_len.insert((range.len(), range.start));
            self.total_bytes += range.len();
        }
    }

    fn remove_entry(&mut self, range: Range<usize>) {
        self.by_start.remove(&range.start);
        self.by_len.remove(&(range.len(), range.start));
        self.total_bytes -= range.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn take_bytes_uses_smallest_merged_range() {
        let mut ranges = RangeSet::new();
        for range in [0..10, 20..30, 10..20, 40..45] {
            ranges.insert(range);
        }
        assert_eq!(
            [4, 31, 30, 2].map(|len| ranges.take_bytes(len)),
            [Some(41), None, Some(0), None]
        );
    }

    #[test]
    fn shrink_to_releases_only_long_ranges_at_huge_page_boundaries() {
        let mut ranges = RangeSet::new();
        for range in [0..5, 100..200, HUGE_PAGE..5 * HUGE_PAGE] {
            ranges.insert(range);
        }
        assert_eq!(ranges.shrink_to(3 * HUGE_PAGE, 10), [100..200, HUGE_PAGE..3 * HUGE_PAGE]);
        assert_eq!(ranges.total_bytes, 2 * HUGE_PAGE + 5);
    }

    #[test]
    fn take_bytes_conserves_bytes() {
        let (mut ranges, mut random) = (RangeSet::new(), fastrand::Rng::with_seed(1));
        let (mut in_use, mut allocated_ranges) = ([false; 1000], Vec::new());
        ranges.insert(0..1000);
        for _ in 0..20_000 {
            let len = random.usize(1..80);
            if let Some(start) = ranges.take_bytes(len) {
                assert!(!in_use[start..start + len].contains(&true));
                in_use[start..start + len].fill(true);
                allocated_ranges.push(start..start + len);
            } else {
                assert!(in_use.windows(len).all(|window| window.contains(&true)));
                let range = allocated_ranges.swap_remove(random.usize(..allocated_ranges.len()));
                in_use[range.clone()].fill(false);
                ranges.insert(range);
            }
            assert_eq!(ranges.total_bytes, in_use.iter().filter(|used| !**used).count());
        }
    }
}
