//! A minimal protobuf encoder that is independent of the codec.

pub fn encode_varint(value: i64) -> Vec<u8> {
    let (mut rest, mut bytes) = (value as u64, Vec::new());
    while rest >= 0x80 {
        bytes.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    bytes.push(rest as u8);
    bytes
}

pub fn encode_int(tag: i64, value: i64) -> Vec<u8> {
    [encode_varint(tag << 3), encode_varint(value)].concat()
}

pub fn encode_field(tag: i64, contents: impl AsRef<[u8]>) -> Vec<u8> {
    let contents = contents.as_ref();
    [&encode_varint(tag << 3 | 2)[..], &encode_varint(contents.len() as i64), contents].concat()
}

pub fn encode_packed(tag: i64, values: &[i64]) -> Vec<u8> {
    encode_field(tag, values.iter().flat_map(|&value| encode_varint(value)).collect::<Vec<_>>())
}

pub fn encode_named_tensor(name: &str, code: i64, dims: &[i64], data: &[u8]) -> Vec<u8> {
    let dims: Vec<u8> = dims.iter().flat_map(|&dim| encode_int(1, dim)).collect();
    [&dims[..], &encode_int(2, code), &encode_field(8, name), data].concat()
}

/// Encodes a TensorProto named `w`.
pub fn encode_tensor_proto(code: i64, dims: &[i64], data: &[u8]) -> Vec<u8> {
    encode_named_tensor("w", code, dims, data)
}

/// Encodes a ModelProto whose graph has the fields in `graph`.
pub fn encode_model(graph: &[Vec<u8>]) -> Vec<u8> {
    [encode_int(1, 10), encode_field(7, graph.concat()), encode_field(8, encode_int(2, 21))]
        .concat()
}

/// Encodes a Constant node as a GraphProto field.
pub fn encode_constant(output: &str, value: &[u8]) -> Vec<u8> {
    let attribute = [encode_field(1, "value"), encode_field(5, value), encode_int(20, 4)].concat();
    encode_field(
        1,
        [encode_field(2, output), encode_field(4, "Constant"), encode_field(5, attribute)].concat(),
    )
}

/// Encodes an If node with only a `then_branch` as a GraphProto field.
pub fn encode_branch(output: &str, graph: &[Vec<u8>]) -> Vec<u8> {
    let attribute =
        [encode_field(1, "then_branch"), encode_field(6, graph.concat()), encode_int(20, 5)]
            .concat();
    encode_field(
        1,
        [encode_field(2, output), encode_field(4, "If"), encode_field(5, attribute)].concat(),
    )
}

pub fn make_pattern(len: usize, seed: u8) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 ^ seed).collect()
}
