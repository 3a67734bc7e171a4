use dlferry::{CopyPolicy::*, proto::*, *};
use dlferry_support::{assert_fails, models::*};

use crate::{get_floats, make_vector};

fn is_unsupported(dtype: DType) -> bool {
    if dtype == DType::FLOAT8_E8M0FNU {
        return dlferry_support::load_runtime().version().starts_with("1.25.");
    }
    dtype.to_onnx().is_err() || dtype.kind() == DTypeKind::Complex || dtype.bits() == 6
}

fn make_cast_session(from: DType, to: DType) -> Session {
    let node = NodeProto::new("Cast", ["x"], ["y"])
        .with(AttributeProto::int("to", to.to_onnx().unwrap().into()));
    make_session(make_model(
        vec![node],
        &[("x", make_tensor_type(from, "n"))],
        &[("y", make_tensor_type(to, "n"))],
    ))
}

#[test]
fn cast_round_trips_every_dtype() {
    // The official CPU builds have no float4 kernel.
    for dtype in
        DType::all().filter(|&dtype| !is_unsupported(dtype) && dtype != DType::FLOAT4_E2M1FN)
    {
        let values: &[f32] = match dtype.kind() {
            DTypeKind::Bool => &[1.0, 0.0, 1.0],
            DTypeKind::Int => &[1.0, -2.0, -1.0, 0.0, 1.0],
            DTypeKind::UInt => &[1.0, 3.0, 2.0, 0.0, 1.0],
            _ => &[0.5, 4.0, 1.0],
        };
        let (narrow, widen) =
            (make_cast_session(DType::FLOAT32, dtype), make_cast_session(dtype, DType::FLOAT32));
        assert_eq!(narrow.outputs()[0].value_type(), &make_tensor_type(dtype, "n"));
        let outputs = narrow.run([("x", make_vector(values))]).unwrap();
        let narrowed = outputs.tensor("y").unwrap();
        let parse_scalar = |scalar: Scalar| {
            scalar.to_string().replace("true", "1").replace("false", "0").parse::<f32>().unwrap()
        };
        assert_eq!(
            (
                narrowed.dtype(),
                &narrowed.scalars().unwrap().map(parse_scalar).collect::<Vec<_>>()[..]
            ),
            (dtype, values)
        );
        for input in [narrowed.clone(), narrowed.unpack(IfNeeded).unwrap()] {
            assert_eq!(get_floats(&widen.run([("x", input)]).unwrap(), "y"), values, "{dtype}");
        }
    }
}

#[test]
fn borrowed_value_shares_supported_dtypes() {
    dlferry_support::load_runtime();
    for dtype in DType::all().filter(|&dtype| !is_unsupported(dtype)) {
        let tensor = Tensor::zeros(dtype, &[3, 3]).unwrap();
        let borrowed = interop::BorrowedValue::new(&tensor.view());
        let round_tripped = unsafe { interop::into_tensor(borrowed.unwrap().into_ort()) }.unwrap();
        assert_eq!(
            (round_tripped.dtype(), round_tripped.shape(), round_tripped.data_ptr()),
            (dtype, tensor.shape(), tensor.data_ptr())
        );
    }
}

#[test]
fn borrowed_value_rejects_unsupported_dtypes() {
    dlferry_support::load_runtime();
    for dtype in DType::all().filter(|&dtype| is_unsupported(dtype)) {
        let tensor = Tensor::zeros(dtype, &[3, 3]).unwrap();
        let borrowed = interop::BorrowedValue::new(&tensor.view());
        assert_fails(borrowed, ErrorKind::DType, &[&dtype.to_string()]);
    }
}
