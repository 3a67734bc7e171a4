use dlferry_bridge::*;

use crate::get_error_kind;

#[test]
fn from_onnx_round_trips_every_numeric_code() {
    let codes: Vec<i32> = DType::all().filter_map(|dtype| dtype.to_onnx().ok()).collect();
    assert_eq!(codes, (1..=28).filter(|&code| code != 8).collect::<Vec<_>>());
    for code in codes {
        assert_eq!(DType::from_onnx(code).unwrap().to_onnx().unwrap(), code);
    }
}

#[test]
fn from_onnx_rejects_non_numeric_codes() {
    for code in [-1, 0, 8, 29] {
        assert_eq!(get_error_kind(DType::from_onnx(code)), ErrorKind::DType);
    }
}

#[test]
fn dtype_parse_accepts_numpy_and_onnx_names_in_any_case() {
    for dtype in DType::all() {
        assert_eq!(dtype.to_string().to_uppercase().parse::<DType>().unwrap(), dtype);
    }
    for (text, dtype) in [
        ("Float", DType::FLOAT32),
        ("double", DType::FLOAT64),
        (" float8e8m0", DType::FLOAT8_E8M0FNU),
    ] {
        assert_eq!(text.parse::<DType>().unwrap(), dtype);
    }
}

#[test]
fn dtype_parse_rejects_unknown_name() {
    assert_eq!(get_error_kind("float33".parse::<DType>()), ErrorKind::DType);
}

#[test]
fn to_onnx_rejects_dtype_without_onnx_code() {
    let vector = DType::from_dlpack(2, 32, 4).unwrap();
    assert_eq!(vector.to_onnx().unwrap_err().to_string(), "ONNX has no data type for float32_x4");
    assert_eq!(get_error_kind(DType::COMPLEX32.to_onnx()), ErrorKind::DType);
}

#[test]
fn dtype_from_dlpack_rejects_unknown_types() {
    for (code, bits, lanes) in
        [(17, 8, 1), (15, 8, 1), (6, 1, 1), (15, 6, 2), (0, 24, 1), (19, 8, 1)]
    {
        assert_eq!(get_error_kind(DType::from_dlpack(code, bits, lanes)), ErrorKind::DType);
    }
}

#[test]
fn scalar_display_prints_decoded_values() {
    let cases: [(DType, &[u8], &str); 8] = [
        (DType::INT4, &[0x7C], "-4 7"),
        (DType::INT16, &[0xFE, 0xFF, 1, 0], "-2 1"),
        (DType::FLOAT16, &[0, 0x3C, 0, 0xFC], "1.0 -inf"),
        (DType::BFLOAT16, &[0x80, 0x3F, 0, 0xC0], "1.0 -2.0"),
        (DType::FLOAT8_E4M3FN, &[0x7E, 0x7F], "448.0 NaN"),
        (DType::FLOAT8_E8M0FNU, &[127, 130], "1.0 8.0"),
        (DType::FLOAT4_E2M1FN, &[0xF1], "0.5 -6.0"),
        (DType::COMPLEX32, &[0, 0x3C, 0, 0xC0, 0, 0, 0, 0x3C], "1.0-2.0j 0.0+1.0j"),
    ];
    for (dtype, bytes, expected) in cases {
        let tensor =
            Tensor::from_bytes(bytes, dtype, &[2], ByteOrder::Little, CopyPolicy::IfNeeded)
                .unwrap();
        let printed: Vec<String> =
            tensor.scalars().unwrap().map(|value| value.to_string()).collect();
        assert_eq!(printed.join(" "), expected);
    }
}
