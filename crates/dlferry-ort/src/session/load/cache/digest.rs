//! Parallel hashing of large byte strings.

use std::sync::OnceLock;

use dlferry_bridge::internal::{for_each, get_thread_count};
use twox_hash::XxHash3_128;

/// Contents are split into chunks of this size, which threads hash in parallel.
const CHUNK_BYTES: usize = 2 << 20;

/// Returns a digest of the contents, order and lengths of `parts`, as 32 hexadecimal digits.
pub(super) fn compute_digest(parts: &[&[u8]]) -> String {
    let chunks: Vec<(&[u8], OnceLock<u128>)> = parts
        .iter()
        .flat_map(|part| part.chunks(CHUNK_BYTES))
        .map(|chunk| (chunk, OnceLock::new()))
        .collect();
    let threads = get_thread_count(parts.iter().map(|part| part.len()).sum());
    for_each(threads, chunks.iter(), |(chunk, hash)| {
        hash.get_or_init(|| XxHash3_128::oneshot(chunk));
    });
    let lens = parts.iter().map(|part| part.len() as u128);
    let hashes = chunks.iter().filter_map(|(_, hash)| hash.get().copied());
    let summary: Vec<u8> = lens.chain(hashes).flat_map(u128::to_le_bytes).collect();
    format!("{:032x}", XxHash3_128::oneshot(&summary))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compute_digest_depends_on_every_byte_and_boundary() {
        let mut bytes = vec![0u8; 3 * CHUNK_BYTES + 5];
        let mut digests = std::collections::HashSet::from([compute_digest(&[&bytes])]);
        assert!(!digests.insert(compute_digest(&[&bytes])));
        for index in [0, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 9, 3 * CHUNK_BYTES + 4] {
            bytes[index] = 1;
            assert!(digests.insert(compute_digest(&[&bytes])), "{index}");
            bytes[index] = 0;
        }
        assert!(digests.insert(compute_digest(&[&bytes[..CHUNK_BYTES], &bytes[CHUNK_BYTES..]])));
        assert!(digests.insert(compute_digest(&[&bytes, &[]])));
    }
}
