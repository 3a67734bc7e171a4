//! Tests of `astype_checked`. The Python tests compare the values of `astype` with NumPy's.

use dlferry_bridge::*;

use crate::get_error_kind;

fn is_accepted<T: Element>(value: T, dtype: DType) -> bool {
    match Tensor::from_vec(vec![value], &[]).unwrap().astype_checked(dtype) {
        Ok(_) => true,
        rejected => {
            assert_eq!(get_error_kind(rejected), ErrorKind::OutOfRange);
            false
        }
    }
}

#[test]
fn astype_checked_rejects_first_value_that_rounds_out_of_range() {
    // Each threshold is halfway between the largest finite value and its successor.
    for (dtype, threshold) in [
        (DType::FLOAT16, 65520.0),
        (DType::BFLOAT16, f32::from_bits(0x7F7F_8000)),
        (DType::FLOAT8_E5M2, 61440.0),
        // The tie rounds down, to the even 448.
        (DType::FLOAT8_E4M3FN, 464f32.next_up()),
        (DType::FLOAT8_E4M3FNUZ, 248.0),
        (DType::FLOAT6_E3M2FN, 30.0),
        (DType::FLOAT4_E2M1FN, 7.0),
        (DType::COMPLEX32, 65520.0),
    ] {
        for sign in [1.0, -1.0] {
            assert!(is_accepted(sign * threshold.next_down(), dtype), "{dtype}");
            assert!(!is_accepted(sign * threshold, dtype), "{dtype}");
        }
    }
    assert!(is_accepted(65520f64.next_down(), DType::FLOAT16));
    assert!(is_accepted(1e-300, DType::FLOAT32) && !is_accepted(1e300, DType::FLOAT32));
    assert!(is_accepted(1e300, DType::COMPLEX128) && is_accepted(1e300, DType::BOOL));
    assert!(is_accepted(3e-39f32, DType::FLOAT8_E8M0FNU));
    assert!(!is_accepted(-1f32, DType::FLOAT8_E8M0FNU));
}

#[test]
fn astype_checked_rejects_special_values_that_dtype_lacks() {
    for (dtype, has_infinity, has_nan) in [
        (DType::BFLOAT16, true, true),
        (DType::FLOAT8_E5M2, true, true),
        (DType::FLOAT8_E4M3FN, false, true),
        (DType::FLOAT4_E2M1FN, false, false),
        (DType::INT64, false, false),
    ] {
        assert_eq!(is_accepted(f32::NEG_INFINITY, dtype), has_infinity, "{dtype}");
        assert_eq!(is_accepted(f32::NAN, dtype), has_nan, "{dtype}");
    }
}

#[test]
fn astype_checked_rejects_integers_that_wrap() {
    for (dtype, min, max) in [
        (DType::INT4, -8, 7),
        (DType::UINT8, 0, 255),
        (DType::INT32, i32::MIN.into(), i32::MAX.into()),
        (DType::UINT32, 0, i64::from(u32::MAX)),
    ] {
        for (value, expected) in [(min - 1, false), (min, true), (max, true), (max + 1, false)] {
            assert_eq!(is_accepted(value, dtype), expected, "{value} to {dtype}");
            assert_eq!(is_accepted(value as f64, dtype), expected, "{value}.0 to {dtype}");
        }
    }
    assert!(is_accepted(i64::MAX, DType::UINT64) && !is_accepted(u64::MAX, DType::INT64));
    assert!(is_accepted(-0.9f32, DType::UINT8));
}

#[test]
fn astype_checked_names_first_overflow_across_threads() {
    let mut elements = vec![0f32; 1 << 20];
    elements[500_000] = 1e6;
    elements[524_288] = 2e6;
    let tensor = Tensor::from_vec(elements, &[1 << 20]).unwrap();

    assert_eq!(
        tensor.astype_checked(DType::INT16).unwrap_err().to_string(),
        "element 500000 is 1000000.0, which is outside the range of int16"
    );
}

#[test]
fn astype_ignores_high_bits_of_padded_elements() {
    let bytes = [0xF1u8, 0x5F];
    for (dtype, expected) in [(DType::INT4, [1f32, -1.0]), (DType::FLOAT4_E2M1FN, [0.5, -6.0])] {
        let parts = RawParts::new(bytes.as_ptr().cast(), dtype, &[2]).padded(true);
        let view = unsafe { TensorView::from_raw_parts(parts) }.unwrap();
        assert_eq!(view.astype(DType::FLOAT32).unwrap().as_slice::<f32>().unwrap(), expected);
    }
}
