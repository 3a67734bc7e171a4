//! Memory mappings whose pages are resident only while they are in use.

pub(super) mod mapping;
mod ref_counts;
