//! Parses arbitrary bytes as a PyTorch checkpoint. Its stored members have no verified checksum, so
//! mutations reach the pickle.
#![no_main]

use dlferry::*;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(weights) = Weights::from_bytes(data.to_vec(), Format::PyTorch, ReadOptions::new())
    else {
        return;
    };
    for name in weights.names().take(64) {
        let value_type = weights.value_type(name).unwrap();
        // A view that repeats elements may have 16 GiB.
        let is_small = |dim: &Dim| matches!(dim, Dim::Fixed(..=16));
        if value_type.shape().is_some_and(|dims| dims.len() <= 4 && dims.iter().all(is_small)) {
            for copy in [CopyPolicy::IfNeeded, CopyPolicy::Never] {
                let Ok(tensor) = weights.tensor(name, copy) else { continue };
                assert_eq!(value_type, ValueType::fixed(tensor.dtype(), tensor.shape()));
                assert_eq!(tensor.deep_copy().unwrap().nbytes(), tensor.nbytes());
            }
        }
    }
});
