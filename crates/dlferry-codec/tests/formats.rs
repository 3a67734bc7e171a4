//! Tests of `.npy`, `.npz` and `.safetensors` on hand-encoded bytes, independent of host byte
//! order.

use std::{
    fs,
    io::{Cursor, Write},
};

use dlferry_bridge::{CopyPolicy::*, CopyReason, DType, ErrorKind, Result, Tensor};
use dlferry_codec::{Bytes, Format, ReadOptions, Weights, load_tensor, save_tensor};
use zip::{CompressionMethod, ZipArchive, ZipWriter, write::SimpleFileOptions};

fn encode_npy(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let text = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}");
    let text = format!("{text:117}\n");
    [b"\x93NUMPY\x01\x00", &(text.len() as u16).to_le_bytes()[..], text.as_bytes(), data].concat()
}

fn encode_npz(name: &str, member: &[u8]) -> Vec<u8> {
    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let options = SimpleFileOptions::default().compression_method(CompressionMethod::STORE);
    archive.start_file(name, options).unwrap();
    archive.write_all(member).unwrap();
    archive.finish().unwrap().into_inner()
}

/// Encodes an archive of one deflated `member` whose declared uncompressed size is `len`.
fn encode_deflated_npz(member: &[u8], len: u32) -> Vec<u8> {
    let mut deflater = flate2::write::DeflateEncoder::new(Vec::new(), Default::default());
    deflater.write_all(member).unwrap();
    let mut bytes = encode_npz("w.npy", &deflater.finish().unwrap());
    let directory = bytes.windows(4).rposition(|magic| magic == b"PK\x01\x02").unwrap();
    bytes[directory + 10] = 8;
    bytes[directory + 16..][..4].copy_from_slice(&crc32fast::hash(member).to_le_bytes());
    bytes[directory + 24..][..4].copy_from_slice(&len.to_le_bytes());
    bytes
}

fn encode_safetensors(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn read_first_tensor(bytes: impl Into<Bytes>, format: Format) -> Result<Tensor> {
    let weights = Weights::from_bytes(bytes, format, ReadOptions::new())?;
    weights.tensor(weights.names().next().unwrap_or_default(), IfNeeded)?.contiguous(IfNeeded)
}

#[test]
fn npy_reads_both_byte_orders_and_fortran_order() {
    let little = encode_npy("'<i2'", "False", "(2L, 1L)", &[1, 2, 3, 4]);
    assert_eq!(
        read_first_tensor(little, Format::Npy).unwrap().as_slice::<i16>().unwrap(),
        [0x201, 0x403]
    );
    let big = encode_npy("\">i2\"", "True", "(2, 2)", &[0, 1, 0, 2, 0, 3, 0, 4]);
    let archives = [encode_npz("w.npy", &big), encode_deflated_npz(&big, big.len() as u32)];
    for (bytes, format) in
        archives.map(|archive| (archive, Format::Npz)).into_iter().chain([(big, Format::Npy)])
    {
        assert_eq!(
            read_first_tensor(bytes, format).unwrap().as_slice::<i16>().unwrap(),
            [1, 3, 2, 4]
        );
    }
}

#[test]
fn pytorch_reads_negated_strided_view_in_both_byte_orders() {
    // The view has the offset 1, the shape (2, 2) and the strides (1, 2) in 5 int16 elements.
    let pickle: &[u8] =
        b"ctorch._utils\n_rebuild_tensor_v2\n((Nctorch\nShortStorage\n\x8c\x010NK\x05tQ\
        K\x01(K\x02K\x02t(K\x01K\x02t\x89N}\x8c\x03neg\x88stR.";
    for (order, encode) in [("little", i16::to_le_bytes as fn(_) -> _), ("big", i16::to_be_bytes)] {
        let storage = [0, 1, 2, 256, -4].map(encode).concat();
        let members = [("data.pkl", pickle), ("byteorder", order.as_bytes()), ("data/0", &storage)];
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        let options = SimpleFileOptions::default().compression_method(CompressionMethod::STORE);
        for (name, contents) in members {
            archive.start_file(format!("archive/{name}"), options).unwrap();
            archive.write_all(contents).unwrap();
        }
        let tensor = read_first_tensor(archive.finish().unwrap().into_inner(), Format::PyTorch);
        assert_eq!(tensor.unwrap().as_slice::<i16>().unwrap(), [-1, -256, -2, 4]);
    }
}

#[test]
fn save_tensor_writes_mappable_payload() {
    let directory = tempfile::tempdir().unwrap();
    for name in ["w.NPY", "w.Npz", "w.SafeTensors"] {
        let path = directory.path().join(name);
        save_tensor(&Tensor::from_vec(vec![0x0A0B0C0Di32; 3], &[3]).unwrap(), &path, "w").unwrap();
        assert_eq!(
            load_tensor(&path, IfNeeded).unwrap().as_slice::<i32>().unwrap(),
            [0x0A0B0C0D; 3]
        );
        let bytes = Bytes::from(fs::read(&path).unwrap());
        let offset = bytes.windows(4).position(|data| data == [0xD, 0xC, 0xB, 0xA]).unwrap();
        assert_eq!(offset % 64, 0, "{name}");
        let shared =
            read_first_tensor(bytes.clone(), Format::of(name).unwrap()).unwrap().data_ptr();
        assert_eq!(
            shared == bytes[offset..].as_ptr().cast(),
            cfg!(target_endian = "little"),
            "{name}"
        );
    }
}

#[test]
fn tensor_readers_report_specific_error_for_invalid_file() {
    use ErrorKind as Kind;
    use Format::*;
    let encode_array = |descr, shape| encode_npy(descr, "False", shape, &[7; 4]);
    let valid = encode_array("'|u1'", "(4,)");
    let mut flipped = encode_npz("w.npy", &valid);
    let offset = flipped.windows(4).position(|data| data == [7; 4]).unwrap();
    flipped[offset] = 8;
    let entry = r#"{"w":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}"#;
    let cases = [
        (encode_array("'|O'", "(1,)"), Npy, Kind::Unsupported, "pickled"),
        (encode_array("[('a', '<i4')]", "(1,)"), Npy, Kind::DType, "structured"),
        (encode_array("'<V2'", "(2,)"), Npy, Kind::DType, "bfloat16"),
        (encode_array("'<M8[s]'", "(2,)"), Npy, Kind::DType, "M8[s]"),
        (encode_array("'<U0'", "(1099511627776,)"), Npy, Kind::DType, "U0"),
        (encode_array("'<U1'", "(1,)"), Npy, Kind::OutOfRange, "not Unicode"),
        (
            encode_array("'|u1'", "(1099511627776,)"),
            Npy,
            Kind::Length,
            "1099511627776 bytes, but there are 4",
        ),
        (encode_array("'|u1'", "(3,)"), Npy, Kind::Length, "needs 3 bytes"),
        (encode_array("'|u1'", "(-4,)"), Npy, Kind::Shape, "negative"),
        (encode_array("'<f8'", "(4611686018427387904, 4)"), Npy, Kind::Shape, "overflows"),
        (encode_array("'|u1'", &format!("({})", "1,".repeat(65))), Npy, Kind::Limit, "rank 65"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff".to_vec(), Npy, Kind::Limit, "4294967295 bytes"),
        (valid[..40].to_vec(), Npy, Kind::Malformed, "truncated"),
        (encode_npz("w.npy", &valid), Npy, Kind::WrongFormat, "zip archive"),
        (valid.clone(), Npz, Kind::WrongFormat, ".npy file"),
        (encode_npz("model/data.pkl", b"."), Npz, Kind::WrongFormat, "data.pkl"),
        (flipped, Npz, Kind::Malformed, "\"w\": the archive is corrupt or truncated: checksum"),
        (encode_deflated_npz(&valid, 4_000_000_000), Npz, Kind::Limit, "declares 4000000000 bytes"),
        (
            encode_deflated_npz(&encode_array("'|u1'", "(999,)"), 128 + 999),
            Npz,
            Kind::Malformed,
            "corrupt",
        ),
        (encode_safetensors(entry, &[7]), Safetensors, Kind::Malformed, "truncated"),
        (b"version https://git-lfs.github.com".to_vec(), Safetensors, Kind::WrongFormat, "LFS"),
    ];
    for (bytes, format, kind, fragment) in cases {
        let error = read_first_tensor(bytes, format).expect_err(fragment);
        assert!(
            error.kind() == kind && error.to_string().contains(fragment),
            "{fragment}: {error:?}"
        );
    }
}

#[test]
fn compressed_npz_member_requires_copy() {
    let valid = encode_npy("'|u1'", "False", "(4,)", &[7; 4]);
    let compressed =
        Weights::from_bytes(encode_deflated_npz(&valid, 132), Format::Npz, ReadOptions::new())
            .unwrap();
    assert_eq!(
        compressed.get("w", Never).unwrap_err().kind(),
        ErrorKind::CopyRequired(CopyReason::Compressed)
    );
}

#[test]
fn tensor_readers_fail_safely_on_corrupt_files() {
    let array = encode_npy("'<i2'", "True", "(2, 2)", &[1, 0, 2, 0, 3, 0, 4, 0]);
    let entry = r#"{"w":{"dtype":"I16","shape":[2,2],"data_offsets":[0,8]}}"#;
    let seeds = [
        (encode_npz("w.npy", &array), Format::Npz),
        (encode_deflated_npz(&array, array.len() as u32), Format::Npz),
        (encode_safetensors(entry, &[0; 8]), Format::Safetensors),
        (encode_npy("'<U1'", "True", "(2, 1)", b"a\0\0\0b\0\0\0"), Format::Npy),
        (array, Format::Npy),
    ];
    let mut rng = fastrand::Rng::with_seed(5);
    for (seed, format) in seeds.iter().cycle().take(10_000) {
        let (mut bytes, offset) = (seed.clone(), rng.usize(..seed.len()));
        match rng.u8(..4) {
            0 => bytes.truncate(offset),
            1 => bytes[offset] = rng.choice(*b"09-,()'\xff\0").unwrap(),
            _ => bytes[offset] = rng.u8(..),
        }
        if let (Ok(tensor), Format::Npz) = (read_first_tensor(bytes, *format), format) {
            assert_eq!(tensor.as_slice::<i16>().unwrap(), [1, 3, 2, 4]);
        }
    }
}

#[test]
fn npz_escapes_unsafe_member_names() {
    let directory = tempfile::tempdir().unwrap();
    let (path, scalar) =
        (directory.path().join("w.npz"), Tensor::zeros(DType::UINT8, &[]).unwrap());
    let names = ["../up", "/root", "C:\\x", "a%2Fb", "dense/kernel:0", "größe"];
    Weights::new(names.map(|name| (name, scalar.clone()))).unwrap().save(&path).unwrap();
    assert!(Weights::open(&path).unwrap().names().eq(names));
    let mut archive = ZipArchive::new(fs::File::open(&path).unwrap()).unwrap();
    let members = ["..%2Fup", "%2Froot", "C%3A%5Cx", "a%252Fb", "dense/kernel:0", "größe"];
    for (index, member) in members.iter().enumerate() {
        assert_eq!(
            archive.by_index_raw(index).unwrap().name_raw(),
            format!("{member}.npy").as_bytes()
        );
    }
}

#[test]
fn save_tensor_keeps_old_file_after_failure() {
    let directory = tempfile::tempdir().unwrap();
    for name in ["w.npy", "w.npz", "w.safetensors"] {
        let path = directory.path().join(name);
        save_tensor(&Tensor::from_vec(vec![1u8; 8], &[8]).unwrap(), &path, "w").unwrap();
        let error =
            save_tensor(&Tensor::zeros(DType::INT4, &[2]).unwrap(), &path, "w").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::DType);
        assert!(
            [name, "\"w\"", "int4"].iter().all(|fragment| error.to_string().contains(fragment)),
            "{error}"
        );
        let mapped = load_tensor(&path, Never).unwrap();
        assert_eq!(mapped.as_slice::<u8>().unwrap(), [1; 8]);
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 3);
}

#[test]
fn save_tensor_overwrite_preserves_live_mapping() {
    let directory = tempfile::tempdir().unwrap();
    let make_tensor = |value| Tensor::from_vec(vec![value; 8], &[8]).unwrap();
    for name in ["w.npy", "w.npz", "w.safetensors"] {
        let path = directory.path().join(name);
        save_tensor(&make_tensor(1u8), &path, "w").unwrap();
        let mapped = load_tensor(&path, Never).unwrap();
        save_tensor(&make_tensor(2), &path, "w").unwrap();
        assert_eq!(mapped.as_slice::<u8>().unwrap(), [1; 8]);
        assert_eq!(load_tensor(&path, Never).unwrap().as_slice::<u8>().unwrap(), [2; 8]);
    }
    assert_eq!(directory.path().read_dir().unwrap().count(), 3);
}
