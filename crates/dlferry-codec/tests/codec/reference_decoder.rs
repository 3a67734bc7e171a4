//! Compares the codec with the `onnx-protobuf` crate on seeded random tensors.

use dlferry_bridge::{CopyPolicy::*, *};
use dlferry_codec::{Model, ReadOptions, decode_tensor, encode_tensor};
use fastrand::Rng;
use onnx_protobuf::TensorProto as ReferenceTensor;
use protobuf::Message;

use crate::{models::encode_all_locations_model, to_little_endian};

/// Generates a random tensor's dtype, shape and little-endian bytes.
fn generate_tensor(rng: &mut Rng) -> (DType, Vec<i64>, Vec<u8>) {
    let dtypes: Vec<_> = DType::all().filter(|dtype| dtype.to_onnx().is_ok()).collect();
    let dtype = rng.choice(dtypes).unwrap();
    let shape: Vec<i64> = (0..rng.usize(..4)).map(|_| rng.i64(0..14)).collect();
    let bits = shape.iter().product::<i64>() as usize * dtype.bits();
    let mut bytes: Vec<u8> = (0..bits.div_ceil(8))
        .map(|_| if dtype == DType::BOOL { rng.u8(..2) } else { rng.u8(..) })
        .collect();
    if !bits.is_multiple_of(8) {
        bytes[bits / 8] &= (1 << (bits % 8)) - 1;
    }
    (dtype, shape, bytes)
}

fn make_typed_message(dtype: DType, shape: &[i64], bytes: &[u8]) -> ReferenceTensor {
    let mut message = ReferenceTensor {
        data_type: dtype.to_onnx().unwrap(),
        dims: shape.to_vec(),
        ..Default::default()
    };
    let split_words = |width: usize| {
        bytes
            .chunks(width)
            .map(|word| word.iter().rev().fold(0u64, |all, &byte| all << 8 | u64::from(byte)))
    };
    match dtype {
        DType::FLOAT32 | DType::COMPLEX64 => {
            message.float_data = split_words(4).map(|bits| f32::from_bits(bits as u32)).collect()
        }
        DType::FLOAT64 | DType::COMPLEX128 => {
            message.double_data = split_words(8).map(f64::from_bits).collect()
        }
        DType::INT64 => message.int64_data = split_words(8).map(|bits| bits as i64).collect(),
        DType::UINT32 | DType::UINT64 => {
            message.uint64_data = split_words(dtype.bits() / 8).collect()
        }
        DType::INT8 => {
            message.int32_data = split_words(1).map(|bits| (bits as i8).into()).collect()
        }
        DType::INT16 => {
            message.int32_data = split_words(2).map(|bits| (bits as i16).into()).collect()
        }
        _ if dtype.bits() == 6 => {
            let get_bit = |offset: usize| i32::from(bytes[offset / 8] >> (offset % 8) & 1);
            let len = shape.iter().product::<i64>() as usize;
            message.int32_data =
                (0..len).map(|index| (0..6).map(|i| get_bit(index * 6 + i) << i).sum()).collect();
        }
        _ => {
            message.int32_data =
                split_words(dtype.bits().div_ceil(8)).map(|bits| bits as i32).collect()
        }
    }
    message
}

#[test]
fn tensors_round_trip_through_reference_decoder() {
    for seed in 0..1500 {
        let (dtype, shape, bytes) = generate_tensor(&mut Rng::with_seed(seed));
        let decoded = decode_tensor(
            make_typed_message(dtype, &shape, &bytes).write_to_bytes().unwrap(),
            IfNeeded,
        )
        .unwrap();
        assert_eq!(
            (decoded.dtype(), decoded.shape(), &to_little_endian(&decoded)),
            (dtype, &shape[..], &bytes),
            "seed {seed}"
        );

        let name = "n".repeat(seed as usize % 70);
        let reference =
            ReferenceTensor::parse_from_bytes(&encode_tensor(&decoded, &name).unwrap()).unwrap();
        let expected = ReferenceTensor {
            data_type: dtype.to_onnx().unwrap(),
            dims: shape,
            name,
            raw_data: bytes,
            ..Default::default()
        };
        assert_eq!(reference, expected, "seed {seed}");
    }
}

#[test]
fn model_parser_accepts_only_mutations_that_round_trip() {
    let mut round_trip_count = 0;
    for seed in 0..3000 {
        let (mut rng, mut bytes) = (Rng::with_seed(seed), encode_all_locations_model(5));
        for _ in 0..rng.usize(1..4) {
            let offset = rng.usize(..bytes.len());
            bytes[offset] = rng.u8(..);
        }
        let Ok(model) = Model::from_bytes(bytes, ReadOptions::new()) else { continue };
        let read_values = |model: &Model| -> Vec<_> {
            model
                .tensors()
                .iter()
                .map(|tensor| tensor.to_tensor(IfNeeded).ok().as_ref().map(to_little_endian))
                .collect()
        };
        let Ok(saved) = model.to_bytes() else { continue };
        assert_eq!(
            read_values(&Model::from_bytes(saved, ReadOptions::new()).unwrap()),
            read_values(&model),
            "seed {seed}"
        );
        round_trip_count += 1;
    }
    assert!(round_trip_count > 100);
}

#[cfg(feature = "onnx-protobuf")]
#[test]
fn onnx_protobuf_interop_round_trips_tensors() {
    use dlferry_codec::onnx_protobuf_interop::{from_tensor, to_tensor};
    for seed in 0..300 {
        let (dtype, shape, bytes) = generate_tensor(&mut Rng::with_seed(seed));
        let message = from_tensor(
            &to_tensor(make_typed_message(dtype, &shape, &bytes), IfNeeded).unwrap(),
            "w",
        )
        .unwrap();
        assert_eq!((&message.raw_data, &message.dims, &*message.name), (&bytes, &shape, "w"));
        let address = message.raw_data.as_ptr();
        let tensor = to_tensor(message, IfNeeded).unwrap();
        assert!(
            tensor.is_empty() || !crate::CAN_SHARE_MEMORY || tensor.data_ptr() == address.cast()
        );
    }
}
