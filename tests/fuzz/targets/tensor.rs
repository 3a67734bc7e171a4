//! Checks that decoding and re-encoding a value is idempotent.
#![no_main]

use dlferry::*;

fn reencode_value(bytes: Vec<u8>, declared: &ValueType) -> Result<Vec<u8>> {
    let value = ValueFile::from_bytes(bytes, declared, ReadOptions::new())?
        .to_value(CopyPolicy::IfNeeded)?;
    if let Value::Tensor(tensor) = &value {
        tensor.scalars()?.take(16).for_each(drop);
    }
    // A sparse tensor may expand to a huge dense one, so results of 1 MiB or more are skipped.
    ValueFile::new("v", &value, declared)?.to_chunks().map(|chunks| {
        if chunks.iter().map(Bytes::len).sum::<usize>() < 1 << 20 {
            chunks.concat()
        } else {
            Vec::new()
        }
    })
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let make_unknown_type = || Box::new(ValueType::Unknown);
    for declared in [
        ValueType::Unknown,
        ValueType::Sequence(make_unknown_type()),
        ValueType::Optional(make_unknown_type()),
        ValueType::Map(None, make_unknown_type()),
    ] {
        if let Ok(encoded) = reencode_value(data.to_vec(), &declared)
            && !encoded.is_empty()
        {
            assert_eq!(reencode_value(encoded.clone(), &declared).unwrap(), encoded);
        }
    }
});
