use dlferry_bridge::{CopyPolicy::*, *};
use dlferry_codec::*;

use crate::{assert_fails, format_values, wire::*};

fn decode_sparse(
    values: Vec<u8>,
    index_shape: &[i64],
    indices: &[i64],
    shape: &[i64],
) -> Result<Value> {
    let sparse = [
        encode_field(1, values),
        encode_field(2, encode_tensor_proto(7, index_shape, &encode_packed(7, indices))),
        encode_packed(3, shape),
    ]
    .concat();
    Model::from_bytes(encode_model(&[encode_field(15, sparse)]), ReadOptions::new())?
        .tensor("w")?
        .to_value(IfNeeded)
}

fn encode_two_values(code: i64) -> Vec<u8> {
    encode_tensor_proto(code, &[2], &encode_packed(5, if code == 22 { &[0x7F] } else { &[-1, 7] }))
}

#[test]
fn sparse_tensor_expands_linear_and_coordinate_indices() {
    for code in [5, 22] {
        for (index_shape, indices) in [(&[2][..], &[1, 5][..]), (&[2, 2], &[0, 1, 1, 2])] {
            let tensor = decode_sparse(encode_two_values(code), index_shape, indices, &[2, 3])
                .unwrap()
                .into_tensor()
                .unwrap();
            assert_eq!((tensor.shape(), &*format_values(&tensor)), (&[2, 3][..], "0 -1 0 0 0 7"));
        }
    }
    let strings =
        decode_sparse(encode_tensor_proto(8, &[1], &encode_field(6, "a")), &[1], &[1], &[2])
            .unwrap();
    assert!(matches!(strings, Value::Strings(strings) if strings.iter().eq([&b""[..], b"a"])));
}

#[test]
fn sparse_tensor_rejects_invalid_indices_and_excessive_size() {
    assert_fails(
        decode_sparse(encode_two_values(5), &[2], &[1, 6], &[2, 3]),
        ErrorKind::OutOfRange,
        &["\"w\"", "6"],
    );
    assert_fails(
        decode_sparse(encode_two_values(5), &[2, 2], &[0, 0, 0, -1], &[2, 3]),
        ErrorKind::OutOfRange,
        &["-1"],
    );
    assert_fails(
        decode_sparse(encode_two_values(5), &[2], &[4, 4], &[2, 3]),
        ErrorKind::Malformed,
        &["same index 4"],
    );
    assert_fails(
        decode_sparse(encode_two_values(5), &[3], &[0, 1, 2], &[2, 3]),
        ErrorKind::Shape,
        &["[3]"],
    );
    assert_fails(
        decode_sparse(encode_two_values(5), &[2], &[0, 1], &[1 << 40]),
        ErrorKind::Limit,
        &["2199023255552"],
    );
}
