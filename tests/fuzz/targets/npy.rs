//! Parses arbitrary bytes as `.npy`, `.npz`, `.safetensors` and a shard index.
#![no_main]

use dlferry::*;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    for format in [Format::Npy, Format::Npz, Format::Safetensors, Format::SafetensorsIndex] {
        let Ok(weights) = Weights::from_bytes(data.to_vec(), format, ReadOptions::new()) else {
            continue;
        };
        for name in weights.names() {
            if let Ok(tensor) = weights.tensor(name, CopyPolicy::IfNeeded) {
                assert_eq!(
                    weights.value_type(name).unwrap(),
                    ValueType::fixed(tensor.dtype(), tensor.shape())
                );
                assert_eq!(tensor.deep_copy().unwrap().nbytes(), tensor.nbytes());
            }
        }
    }
});
