//! Checks that any model that loads can be saved and reloaded as an equal message.
#![no_main]

use dlferry::*;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(model) = Model::from_bytes(data.to_vec(), ReadOptions::new()) else { return };
    drop((model.inputs(), model.outputs()));
    for tensor in
        model.tensors().iter().filter(|tensor| tensor.nbytes().is_ok_and(|nbytes| nbytes < 1 << 20))
    {
        if let Ok(value) = tensor.to_tensor(CopyPolicy::IfNeeded) {
            assert_eq!((value.shape(), value.nbytes()), (tensor.shape(), tensor.nbytes().unwrap()));
        }
    }
    // Serialization can fail only for external data, because there is no base directory.
    let saved = match model.to_bytes() {
        Err(error) => return assert_eq!(error.kind(), ErrorKind::ExternalData),
        Ok(saved) => saved,
    };
    let reloaded = Model::from_bytes(saved.clone(), ReadOptions::new()).unwrap();
    assert!(reloaded.to_bytes().unwrap() == saved);
    // NaN is not equal to itself, so the `Debug` output is compared as a fallback.
    assert!(
        reloaded.proto() == model.proto()
            || format!("{:?}", reloaded.proto()) == format!("{:?}", model.proto())
    );
});
