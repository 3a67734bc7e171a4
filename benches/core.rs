//! Microbenchmarks of decoding, encoding, byte swapping, gathering and running, each with a peer or
//! a lower bound as its baseline. Run them with `cargo bench`.

use divan::{Bencher, black_box};
use dlferry::{CopyPolicy::*, *};
use dlferry_support::models;
use protobuf::Message;

const SIDE: i64 = 4096;

fn main() {
    divan::main();
}

/// Builds a 64 MiB float32 matrix.
fn make_matrix() -> Tensor {
    Tensor::from_vec((0..SIDE * SIDE).map(|i| i as f32).collect(), &[SIDE, SIDE]).unwrap()
}

fn make_peer_message(tensor: &Tensor) -> onnx_protobuf::TensorProto {
    let (dims, raw_data) = (tensor.shape().to_vec(), tensor.as_bytes().unwrap().to_vec());
    onnx_protobuf::TensorProto { dims, data_type: 1, raw_data, ..Default::default() }
}

#[divan::bench_group(sample_count = 20)]
mod plain_copy_64_mib {
    use super::*;

    #[divan::bench]
    fn to_vec(bencher: Bencher) {
        let tensor = make_matrix();
        bencher.bench(|| tensor.as_bytes().unwrap().to_vec());
    }

    #[divan::bench]
    fn deep_copy(bencher: Bencher) {
        let tensor = make_matrix();
        bencher.bench(|| tensor.deep_copy().unwrap());
    }
}

#[divan::bench_group(sample_count = 20)]
mod decode_64_mib {
    use super::*;

    /// Encodes the matrix so that the message starts `offset` bytes after an aligned address.
    fn encode_at_offset(offset: usize) -> Bytes {
        let message = [vec![0; offset], encode_tensor(&make_matrix(), "w").unwrap()].concat();
        Bytes::from(message).slice(offset..)
    }

    #[divan::bench]
    fn aligned(bencher: Bencher) {
        let message = encode_at_offset(0);
        bencher.bench(|| decode_tensor(message.clone(), Never).unwrap());
    }

    #[divan::bench]
    fn misaligned(bencher: Bencher) {
        let message = encode_at_offset(1);
        bencher.bench(|| decode_tensor(message.clone(), IfNeeded).unwrap());
    }

    #[divan::bench]
    fn onnx_protobuf(bencher: Bencher) {
        let message = encode_at_offset(0);
        bencher.bench(|| onnx_protobuf::TensorProto::parse_from_bytes(&message).unwrap());
    }
}

#[divan::bench_group(sample_count = 20)]
mod decode_4_mi_int64_data {
    use super::*;

    fn encode_message() -> Bytes {
        let int64_data = (0..4i64 << 20).map(|i| i * 7919 % 100_003).collect();
        let message = onnx_protobuf::TensorProto {
            dims: vec![4 << 20],
            data_type: 7,
            int64_data,
            ..Default::default()
        };
        message.write_to_bytes().unwrap().into()
    }

    #[divan::bench]
    fn dlferry(bencher: Bencher) {
        let message = encode_message();
        bencher.bench(|| decode_tensor(message.clone(), IfNeeded).unwrap());
    }

    #[divan::bench]
    fn onnx_protobuf(bencher: Bencher) {
        let message = encode_message();
        bencher.bench(|| onnx_protobuf::TensorProto::parse_from_bytes(&message).unwrap());
    }
}

#[divan::bench_group(sample_count = 20)]
mod encode_64_mib {
    use super::*;

    #[divan::bench]
    fn dlferry(bencher: Bencher) {
        let tensor = make_matrix();
        bencher.bench(|| encode_tensor(&tensor, "w").unwrap());
    }

    #[divan::bench]
    fn onnx_protobuf(bencher: Bencher) {
        let tensor = make_matrix();
        bencher.bench(|| make_peer_message(&tensor).write_to_bytes().unwrap());
    }
}

#[divan::bench(sample_count = 20, args = [DType::UINT16, DType::UINT32, DType::UINT64])]
fn swap_64_mib(bencher: Bencher, dtype: DType) {
    let bytes = Bytes::from(vec![1u8; 64 << 20]);
    let shape = [(64 << 23) / dtype.bits() as i64];
    let foreign =
        if ByteOrder::HOST == ByteOrder::Little { ByteOrder::Big } else { ByteOrder::Little };
    bencher.bench(|| Tensor::from_bytes(bytes.clone(), dtype, &shape, foreign, IfNeeded).unwrap());
}

#[divan::bench_group(sample_count = 20)]
mod gather_64_mib {
    use super::*;

    #[divan::bench]
    fn transposed(bencher: Bencher) {
        let view = make_matrix().permute(&[1, 0]).unwrap();
        bencher.bench(|| view.contiguous(IfNeeded).unwrap());
    }

    #[divan::bench]
    fn nchw_to_nhwc(bencher: Bencher) {
        let view = make_matrix()
            .reshape(&[16, 64, 128, 128], Never)
            .unwrap()
            .permute(&[0, 2, 3, 1])
            .unwrap();
        bencher.bench(|| view.contiguous(IfNeeded).unwrap());
    }
}

mod run_one_node {
    use super::*;

    #[divan::bench]
    fn dlferry(bencher: Bencher) {
        let (session, x) = (
            models::make_session(models::make_negate_model()),
            Tensor::from_vec(vec![1.0f32; 4], &[4]).unwrap(),
        );
        bencher.bench(|| session.run([("x", black_box(&x))]).unwrap());
    }

    #[divan::bench]
    fn ort(bencher: Bencher) {
        use interop::ort::{inputs, session::Session, value::TensorRef};
        dlferry_support::load_runtime();
        let model = Model::new(models::make_negate_model()).to_bytes().unwrap();
        let builder = Session::builder(interop::environment().unwrap()).unwrap();
        let mut session =
            builder.with_intra_threads(1).unwrap().commit_from_memory(&model).unwrap();
        let x = [1.0f32; 4];
        bencher.bench_local(|| {
            drop(
                session
                    .run(inputs!["x" => TensorRef::from_array_view(([4usize], &x[..])).unwrap()])
                    .unwrap(),
            );
        });
    }
}
