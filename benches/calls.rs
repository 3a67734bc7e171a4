//! Measures dlferry's overhead over raw dlpark and ONNX Runtime C calls. Prints one line of JSON
//! per comparison for `cargo xtask bench`.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks)]

use std::{hint::black_box, ptr, sync::Arc, time::Instant};

use dlferry::{
    CopyPolicy::Never,
    Tensor,
    dlpack::*,
    interop::{self, ort},
};
use dlpark::{DlpackElement, ffi::DLDevice, metadata::Dynamic};
use ort::AsPointer;

const CALL_COUNT: u32 = 100_000;
const SHAPE: [i64; 3] = [2, 3, 4];

/// Times `dlferry` and `baseline` in alternating rounds, and prints their median seconds per call.
fn compare_timings(work: &str, mut dlferry: impl FnMut(), peer: &str, mut baseline: impl FnMut()) {
    fn time_call(call: &mut impl FnMut()) -> f64 {
        let start = Instant::now();
        (0..CALL_COUNT).for_each(|_| call());
        start.elapsed().as_secs_f64() / f64::from(CALL_COUNT)
    }
    let (mut dlferry_times, mut baseline_times): (Vec<_>, Vec<_>) =
        (0..31).map(|_| (time_call(&mut dlferry), time_call(&mut baseline))).unzip();
    let [dlferry, baseline] = [&mut dlferry_times, &mut baseline_times]
        .map(|times| *times.select_nth_unstable_by(15, f64::total_cmp).1);
    println!(
        "{}",
        serde_json::json!({"work": work, "dlferry_value": dlferry, "peer": peer, "peer_value": baseline})
    );
}

fn export_with_dlpark(values: &Arc<Vec<f32>>) -> Managed<DLManagedTensorVersioned> {
    let (shape, strides) = black_box((&SHAPE[..], &[12i64, 4, 1][..]));
    let mut managed = Dynamic::new(shape, strides).initialize(values.clone()).unwrap();
    managed
        .set_data(values.as_ptr().cast_mut().cast())
        .set_dtype(f32::DTYPE)
        .set_device(DLDevice::CPU);
    unsafe { managed.finish() }
}

fn main() {
    let values = Arc::new(vec![1.0f32; 24]);
    let tensor = Tensor::from_slice(&values, &SHAPE).unwrap();
    let export_tensor = || black_box(&tensor).clone().into_dlpack(Never).unwrap();
    let exported = export_tensor();
    assert_eq!(unsafe { exported.tensor() }.data.cast_const(), tensor.data_ptr());
    compare_timings(
        "Rust: export and delete",
        || drop(black_box(export_tensor())),
        "dlpark",
        || drop(black_box(export_with_dlpark(&values))),
    );

    dlferry_support::load_runtime();
    let (api, memory) = (ort::api(), ort::memory::MemoryInfo::default());
    let float = ort::sys::ONNXTensorElementDataType::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
    let view = tensor.view();
    compare_timings(
        "Rust: borrow as an OrtValue",
        || drop(black_box(interop::BorrowedValue::new(black_box(&view)).unwrap())),
        "the C calls",
        || unsafe {
            let (data, mut value) = (values.as_ptr().cast_mut().cast(), ptr::null_mut());
            assert!(
                (api.CreateTensorWithDataAsOrtValue)(
                    memory.ptr(),
                    data,
                    96,
                    SHAPE.as_ptr(),
                    3,
                    float,
                    &mut value
                )
                .0
                .is_null()
            );
            (api.ReleaseValue)(black_box(value));
        },
    );
}
