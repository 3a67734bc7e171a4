use dlferry_bridge::{CopyPolicy::*, *};
use dlferry_codec::{proto::TensorProto, *};

use crate::{CAN_SHARE_MEMORY, assert_fails, format_values, to_little_endian, wire::*};

fn decode_message(message: &[u8]) -> Result<Tensor> {
    decode_tensor(message.to_vec(), IfNeeded)
}

#[test]
fn raw_and_typed_fields_decode_equally_for_every_dtype() {
    let floats = [0, 0, 0x80, 0x3F, 0, 0, 0, 0xC0];
    let doubles = [0, 0, 0, 0, 0, 0, 0xF0, 0x3F, 0, 0, 0, 0, 0, 0, 0, 0xC0];
    let encode_ints = |values: &[i64]| encode_packed(5, values);
    let minus_two_and_one =
        [0xFE, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 0xFF, 1, 0, 0, 0, 0, 0, 0, 0];
    type Case<'a> = (i64, i64, &'a [u8], Vec<u8>, &'a str);
    #[rustfmt::skip]
    let cases: [Case; 27] = [
        (1, 2, &floats, encode_field(4, floats), "1.0 -2.0"),
        (2, 2, &[0, 255], encode_ints(&[0, 255]), "0 255"),
        (3, 2, &[0x80, 127], encode_ints(&[-128, 127]), "-128 127"),
        (4, 1, &[0xFE, 0xFF], encode_ints(&[65534]), "65534"),
        (5, 1, &[0xFE, 0xFF], encode_ints(&[-2]), "-2"),
        (6, 1, &[0, 0, 0, 0x80], encode_ints(&[-2147483648]), "-2147483648"),
        (7, 2, &minus_two_and_one, encode_packed(7, &[-2, 1]), "-2 1"),
        (9, 2, &[1, 0], encode_ints(&[1, 0]), "true false"),
        (10, 2, &[0, 0x3C, 0, 0xC0], encode_ints(&[0x3C00, 0xC000]), "1.0 -2.0"),
        (11, 2, &doubles, encode_field(10, doubles), "1.0 -2.0"),
        (12, 1, &[0xFE, 0xFF, 0xFF, 0xFF], encode_packed(11, &[4294967294]), "4294967294"),
        (13, 2, &minus_two_and_one, encode_packed(11, &[-2, 1]), "18446744073709551614 1"),
        (14, 1, &floats, encode_field(4, floats), "1.0-2.0j"),
        (15, 1, &doubles, encode_field(10, doubles), "1.0-2.0j"),
        (16, 2, &[0x80, 0x3F, 0, 0xC0], encode_ints(&[0x3F80, -0x4000]), "1.0 -2.0"),
        (17, 2, &[0x38, 0xC0], encode_ints(&[0x38, 0xC0]), "1.0 -2.0"),
        (18, 1, &[0x40], encode_ints(&[0x40]), "1.0"),
        (19, 1, &[0x3C], encode_ints(&[0x3C]), "1.0"),
        (20, 1, &[0x40], encode_ints(&[0x40]), "1.0"),
        (21, 3, &[0xF1, 0x02], encode_ints(&[0xF1, 2]), "1 15 2"),
        (22, 2, &[0xCC], encode_ints(&[0xCC]), "-4 -4"),
        (23, 2, &[0xF1], encode_ints(&[0xF1]), "0.5 -6.0"),
        (24, 1, &[128], encode_ints(&[128]), "2.0"),
        (25, 5, &[0xE4, 1], encode_ints(&[0xE4, 1]), "0 1 2 3 1"),
        (26, 4, &[0xE4], encode_ints(&[-28]), "0 1 -2 -1"),
        (27, 5, &[0x08, 0x84, 0xFE, 0x01], encode_ints(&[8, 16, 40, 63, 1]), "1.0 2.0 -1.0 -7.5 0.125"),
        (28, 1, &[0x0C], encode_ints(&[12]), "1.0"),
    ];
    for (code, len, raw, typed, expected) in cases {
        for data in [encode_field(9, raw), typed] {
            let decoded = decode_message(&encode_tensor_proto(code, &[len], &data)).unwrap();
            assert_eq!(
                (i64::from(decoded.dtype().to_onnx().unwrap()), &*format_values(&decoded)),
                (code, expected)
            );
            assert_eq!(
                encode_tensor(&decoded, "w").unwrap(),
                encode_tensor_proto(code, &[len], &encode_field(9, raw))
            );
        }
    }
}

#[test]
fn int4_decodes_from_sign_extended_values() {
    assert_eq!(
        format_values(
            &decode_message(&encode_tensor_proto(22, &[2], &encode_packed(5, &[-52]))).unwrap()
        ),
        "-4 -4"
    );
}

#[test]
fn int4_padding_bits_encode_as_zero() {
    let dirty = decode_message(&encode_tensor_proto(
        22,
        &[3, 3],
        &encode_field(9, [0x21, 0x43, 0x65, 0x87, 0xFF]),
    ))
    .unwrap();
    assert_eq!(
        encode_tensor(&dirty, "w").unwrap(),
        encode_tensor_proto(22, &[3, 3], &encode_field(9, [0x21, 0x43, 0x65, 0x87, 0x0F]))
    );
}

#[test]
fn decode_tensor_does_not_modify_source() {
    let original =
        encode_tensor_proto(14, &[1], &encode_field(9, [0, 0, 0x80, 0x3F, 0, 0, 0, 0xC0]));
    let message = Bytes::from(original.clone());
    for _ in 0..2 {
        assert_eq!(format_values(&decode_tensor(message.clone(), IfNeeded).unwrap()), "1.0-2.0j");
    }
    assert_eq!(message, original);
}

#[test]
fn decode_tensor_shares_only_aligned_payload() {
    let mut shared_count = 0;
    for name_len in 1..=8 {
        let message = Bytes::from(encode_named_tensor(
            &"abcdefgh"[..name_len],
            7,
            &[1],
            &encode_field(9, 258i64.to_le_bytes()),
        ));
        let payload = message[message.len() - 8..].as_ptr();
        let decoded = decode_tensor(message.clone(), IfNeeded).unwrap();
        assert_eq!(decoded.as_slice::<i64>().unwrap(), [258]);
        assert_eq!(decoded.data_ptr().addr() % 8, 0);
        assert_ne!(decode_tensor(message.clone(), Always).unwrap().data_ptr(), payload.cast());
        if decoded.data_ptr() == payload.cast() {
            shared_count += 1;
        } else {
            let reason =
                if CAN_SHARE_MEMORY { CopyReason::Misaligned } else { CopyReason::ByteOrder };
            assert_fails(decode_tensor(message, Never), ErrorKind::CopyRequired(reason), &["\"a"]);
        }
    }
    assert_eq!(shared_count, usize::from(CAN_SHARE_MEMORY));
    let typed = decode_tensor(encode_tensor_proto(7, &[1], &encode_packed(7, &[1])), Never);
    assert_fails(typed, ErrorKind::CopyRequired(CopyReason::TypedField), &["\"w\"", "typed field"]);
}

#[test]
fn encoding_copies_only_strided_tensors() {
    let matrix = Tensor::from_vec(vec![1u8, 2, 3, 4], &[2, 2]).unwrap();
    let message = TensorProto::from_tensor("w", &matrix, Never).unwrap();
    assert_eq!(message.raw_data.unwrap().as_ptr(), matrix.data_ptr().cast());
    let transposed = matrix.permute(&[1, 0]).unwrap();
    assert_fails(
        TensorProto::from_tensor("w", &transposed, Never),
        ErrorKind::CopyRequired(CopyReason::Strided),
        &["\"w\""],
    );
    assert_eq!(
        encode_tensor(&transposed, "w").unwrap(),
        encode_tensor_proto(2, &[2, 2], &encode_field(9, [1, 3, 2, 4]))
    );
}

#[test]
fn encode_tensor_rejects_dtype_without_onnx_code() {
    let unsupported = Tensor::zeros(DType::COMPLEX32, &[1]).unwrap();
    assert_fails(encode_tensor(&unsupported, "w"), ErrorKind::DType, &["\"w\"", "complex32"]);
}

#[test]
fn decode_error_names_tensor_and_values() {
    let cases: [(Vec<u8>, ErrorKind, &[&str]); 18] = [
        (encode_tensor_proto(1, &[3], &encode_field(9, [0; 8])), ErrorKind::Length, &["12", "8"]),
        (encode_tensor_proto(1, &[1], &encode_field(9, [0; 8])), ErrorKind::Length, &["4", "8"]),
        (encode_tensor_proto(1, &[3], &[]), ErrorKind::Length, &["12", "0"]),
        (
            encode_tensor_proto(1, &[3], &encode_field(4, [0; 8])),
            ErrorKind::Length,
            &["3 entries", "2"],
        ),
        (
            encode_tensor_proto(7, &[1 << 37], &encode_packed(7, &[1])),
            ErrorKind::Length,
            &["137438953472", "1"],
        ),
        (
            encode_tensor_proto(22, &[2], &encode_packed(5, &[1, 2])),
            ErrorKind::Length,
            &["1 entries", "2"],
        ),
        (encode_tensor_proto(8, &[2], &encode_field(6, "a")), ErrorKind::Length, &["2", "1"]),
        (encode_tensor_proto(1, &[2, -3], &[]), ErrorKind::Shape, &["-3"]),
        (
            encode_tensor_proto(1, &[1 << 40, 1 << 40], &[]),
            ErrorKind::Shape,
            &["1099511627776", "overflows"],
        ),
        (
            encode_tensor_proto(2, &[2], &encode_packed(5, &[1, 300])),
            ErrorKind::OutOfRange,
            &["[1] is 300", "255"],
        ),
        (
            encode_tensor_proto(12, &[1], &encode_packed(11, &[1 << 32])),
            ErrorKind::OutOfRange,
            &["4294967296"],
        ),
        (encode_tensor_proto(9, &[1], &encode_packed(5, &[2])), ErrorKind::OutOfRange, &["is 2"]),
        (
            encode_tensor_proto(27, &[1], &encode_packed(5, &[64])),
            ErrorKind::OutOfRange,
            &["64", "63"],
        ),
        (
            encode_tensor_proto(1, &[1], &encode_packed(7, &[1])),
            ErrorKind::Malformed,
            &["float_data", "int64_data"],
        ),
        (
            encode_tensor_proto(8, &[1], &encode_field(9, "a")),
            ErrorKind::Malformed,
            &["string_data", "raw_data"],
        ),
        (
            encode_tensor_proto(7, &[1], &encode_field(7, [1, 0x80])),
            ErrorKind::Malformed,
            &["varint"],
        ),
        (encode_tensor_proto(99, &[1], &encode_field(9, [0])), ErrorKind::DType, &["99"]),
        (
            encode_tensor_proto(
                2,
                &[1],
                &[encode_field(3, encode_int(2, 1)), encode_field(9, [0])].concat(),
            ),
            ErrorKind::Unsupported,
            &["segment"],
        ),
    ];
    for (message, kind, fragments) in cases {
        assert_fails(decode_message(&message), kind, &[&["tensor \"w\""], fragments].concat());
    }
}

#[test]
fn decoding_accepts_packed_unpacked_split_and_reordered_fields() {
    let encode_float = |value: f32| [&[4 << 3 | 5][..], &value.to_le_bytes()].concat();
    let encode_packed_floats = |values: &[f32]| {
        encode_field(4, values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>())
    };
    let encodings = [
        vec![encode_int(2, 7), encode_packed(1, &[2, 2]), encode_packed(7, &[1, -2, 3, 4])],
        vec![
            encode_int(7, 1),
            encode_int(1, 2),
            encode_packed(7, &[-2, 3]),
            encode_int(2, 1),
            encode_int(7, 4),
            encode_packed(1, &[2]),
            encode_int(2, 7),
        ],
        vec![
            encode_packed(7, &[]),
            encode_packed(7, &[1]),
            encode_packed(7, &[-2, 3, 4]),
            encode_field(9, []),
            encode_int(2, 7),
            encode_packed(1, &[2, 2]),
        ],
        vec![
            encode_float(1.0),
            encode_packed_floats(&[-2.0, 3.0]),
            encode_int(2, 1),
            encode_float(4.0),
            encode_packed(1, &[2, 2]),
        ],
    ];
    for fields in encodings {
        let file = ValueFile::from_bytes(fields.concat(), &ValueType::Unknown, ReadOptions::new())
            .unwrap();
        for decoded in
            [file.tensor().unwrap().to_tensor(IfNeeded), decode_message(&file.to_bytes().unwrap())]
        {
            let decoded = decoded.unwrap();
            assert_eq!(
                (decoded.shape(), &*format_values(&decoded).replace(".0", "")),
                (&[2, 2][..], "1 -2 3 4")
            );
        }
    }
}

#[test]
fn decoding_preserves_scalar_and_empty_shapes() {
    assert_eq!(
        decode_message(&encode_tensor_proto(2, &[], &encode_field(9, [7]))).unwrap().shape(),
        [0; 0]
    );
    let empty = decode_tensor(encode_tensor_proto(11, &[1, 8, 0, 4], &[]), Never).unwrap();
    assert_eq!((empty.shape(), to_little_endian(&empty)), (&[1, 8, 0, 4][..], vec![]));
}

#[test]
fn string_tensor_round_trips_arbitrary_bytes() {
    let message = [
        encode_int(1, 3),
        encode_int(2, 8),
        encode_field(6, ""),
        encode_field(6, b"a\0b"),
        encode_field(6, [0xFF]),
    ]
    .concat();
    let file =
        ValueFile::from_bytes(message.clone(), &ValueType::Unknown, ReadOptions::new()).unwrap();
    let value = file.to_value(Never).unwrap();
    assert!(
        matches!(&value, Value::Strings(strings) if strings.iter().eq([&b""[..], b"a\0b", &[0xFF]]))
    );
    assert_eq!(
        ValueFile::new("", &value, &ValueType::Unknown).unwrap().to_bytes().unwrap(),
        message
    );
    assert_fails(decode_message(&message), ErrorKind::DType, &["string[3]"]);
}
