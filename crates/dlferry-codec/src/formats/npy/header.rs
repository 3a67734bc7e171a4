//! The header of an `.npy` file: a Python dict with a dtype, an order and a shape.

use std::ffi::c_long;

use dlferry_bridge::{
    ByteOrder, DType, Result, ValueType, bail, error,
    internal::{MAX_RANK, Size},
};

use super::literal::{Literal, parse_literal};
use crate::{
    formats::{detect, safetensors::get_format_hint},
    tensor::stored::make_fixed_type,
};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit is 10,000 bytes, and rank 64 requires under 1,500.
const MAX_TEXT_LEN: usize = 16 << 10;
/// The maximum number of bytes before the data.
pub(crate) const MAX_HEADER: usize = MAX_TEXT_LEN + 12;

const CODES: [(&str, DType); 14] = [
    ("b1", DType::BOOL),
    ("i1", DType::INT8),
    ("i2", DType::INT16),
    ("i4", DType::INT32),
    ("i8", DType::INT64),
    ("u1", DType::UINT8),
    ("u2", DType::UINT16),
    ("u4", DType::UINT32),
    ("u8", DType::UINT64),
    ("f2", DType::FLOAT16),
    ("f4", DType::FLOAT32),
    ("f8", DType::FLOAT64),
    ("c8", DType::COMPLEX64),
    ("c16", DType::COMPLEX128),
];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Element {
    Number(DType),
    /// A NUL-padded string of this many bytes.
    Bytes(usize),
    /// A NUL-padded string of this many UTF-32 code units.
    Unicode(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct Header {
    pub element: Element,
    pub order: ByteOrder,
    pub fortran: bool,
    pub shape: Vec<i64>,
}

impl Header {
    /// Parses the header at the start of `bytes`, and returns it with the offset of the data.
    pub fn parse(bytes: &[u8]) -> Result<(Self, usize)> {
        let make_truncation_error = |min_len: usize| {
            error!(
                Malformed,
                "the .npy header is truncated: expected at least {min_len} bytes, found {}",
                bytes.len()
            )
        };
        let (start, len) = match bytes.strip_prefix(MAGIC) {
            Some(&[1, _, a, b, ..]) => (10, u32::from_le_bytes([a, b, 0, 0]) as usize),
            Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d]) as usize),
            Some([version @ (0 | 4..), ..]) => {
                bail!(Unsupported, ".npy version {version} is not supported; expected 1 to 3")
            }
            Some([2 | 3, ..]) => return Err(make_truncation_error(12)),
            Some(_) => return Err(make_truncation_error(10)),
            None => {
                return Err(detect::detect_foreign_format(bytes, "a NumPy .npy file")
                    .unwrap_or_else(|| {
                        detect::make_signature_error("a NumPy .npy file", MAGIC, bytes)
                    }));
            }
        };
        if len > MAX_TEXT_LEN {
            bail!(Limit, "the .npy header of {len} bytes exceeds the limit of {MAX_TEXT_LEN}");
        }
        let text = String::from_utf8_lossy(
            bytes.get(start..start + len).ok_or_else(|| make_truncation_error(start + len))?,
        );
        Ok((Self::from_literal(parse_literal(&text)?)?, start + len))
    }

    fn from_literal(literal: Literal) -> Result<Self> {
        let Literal::Dict(entries) = literal else {
            bail!(Malformed, "the .npy header is malformed: expected a dict, found {literal:?}");
        };
        let mut values = [Literal::None, Literal::None, Literal::None];
        for (key, value) in entries {
            let is_key = |name: &&str| matches!(&key, Literal::Text(text) if text == name);
            let Some(index) = ["descr", "fortran_order", "shape"].iter().position(is_key) else {
                bail!(
                    Malformed,
                    "the .npy header has the unknown key {key:?}: expected descr, fortran_order \
                     or shape"
                );
            };
            values[index] = value;
        }
        let [descr, Literal::Bool(fortran), Literal::Tuple(dims)] = &values else {
            let [_, fortran, shape] = &values;
            bail!(
                Malformed,
                "the .npy header is malformed: expected a bool for fortran_order and a tuple for \
                 shape, found {fortran:?} and {shape:?}"
            );
        };
        if dims.len() > MAX_RANK {
            bail!(Limit, "rank {} exceeds the limit of {MAX_RANK}", dims.len());
        }
        let parse_dim = |dim: &Literal| match dim {
            Literal::Int(dim) => Ok(*dim),
            _ => bail!(
                Malformed,
                "the .npy header is malformed: expected a dimension, found {dim:?}"
            ),
        };
        let shape = dims.iter().map(parse_dim).collect::<Result<_>>()?;
        let (element, order) = parse_descr(descr)?;
        Ok(Self { element, order, fortran: *fortran, shape })
    }

    /// Returns the expected size of the data in bytes.
    pub fn nbytes(&self) -> Result<usize> {
        let bits = match self.element {
            Element::Number(dtype) => dtype.bits(),
            Element::Bytes(width) => width * 8,
            Element::Unicode(width) => width * 32,
        };
        Size::from_shape(&self.shape, bits).map(|size| size.nbytes)
    }

    pub fn value_type(&self) -> ValueType {
        match self.element {
            Element::Number(dtype) => ValueType::fixed(dtype, &self.shape),
            Element::Bytes(_) | Element::Unicode(_) => make_fixed_type(None, &self.shape),
        }
    }

    /// Encodes a header for little-endian, row-major data, padded to a multiple of 64 bytes.
    pub fn encode(element: Element, shape: &[i64]) -> Result<Vec<u8>> {
        let descr = match element {
            Element::Number(dtype) => match CODES.iter().find(|(_, candidate)| *candidate == dtype)
            {
                Some((code, _)) => format!("{}{code}", if dtype.bits() == 8 { '|' } else { '<' }),
                None => {
                    bail!(DType, "NumPy files do not support {dtype}{}", get_format_hint(dtype))
                }
            },
            Element::Bytes(width) => format!("|S{width}"),
            Element::Unicode(width) => format!("<U{width}"),
        };
        let dims: String = shape.iter().map(|dim| format!("{dim},")).collect();
        let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({dims})}}");
        // The magic, the version and the length take 10 bytes. The text is padded with spaces, and
        // ends in a newline.
        let len = (10 + text.len() + 1).next_multiple_of(64) - 10;
        let text = format!("{text:0$}\n", len - 1);
        Ok([MAGIC, &[1, 0], &(len as u16).to_le_bytes(), text.as_bytes()].concat())
    }
}

/// Parses a type string, or a tuple of one and a string width or a subarray shape of one element.
fn parse_descr(descr: &Literal) -> Result<(Element, ByteOrder)> {
    let is_one = |dim: &Literal| matches!(dim, Literal::Int(1));
    match descr {
        Literal::Text(text) => parse_type_string(text),
        Literal::Tuple(items) => match &items[..] {
            [Literal::Text(text), Literal::Int(width)] if text.ends_with(['S', 'U', 'a']) => {
                parse_type_string(&format!("{text}{width}"))
            }
            [base, Literal::Int(1)] => parse_descr(base),
            [base, Literal::Tuple(dims)] if dims.iter().all(is_one) => parse_descr(base),
            _ => bail!(DType, "expected a tensor, found a structured array"),
        },
        Literal::List => bail!(DType, "expected a tensor, found a structured array"),
        _ => bail!(Malformed, "the .npy header is malformed: expected a descr, found {descr:?}"),
    }
}

/// Returns the numeric dtype for a kind and size such as `f4`, a character code, or a name.
fn find_dtype(code: &str) -> Option<DType> {
    let code = match code {
        "?" | "bool" | "bool_" => "b1",
        "b" | "byte" => "i1",
        "h" | "short" => "i2",
        "i" | "intc" => "i4",
        "q" | "longlong" => "i8",
        "l" | "long" => &format!("i{}", size_of::<c_long>()),
        "n" | "p" | "int" | "int_" | "intp" => &format!("i{}", size_of::<isize>()),
        "B" | "ubyte" => "u1",
        "H" | "ushort" => "u2",
        "I" | "uintc" => "u4",
        "Q" | "ulonglong" => "u8",
        "L" | "ulong" => &format!("u{}", size_of::<c_long>()),
        "N" | "P" | "uint" | "uintp" => &format!("u{}", size_of::<usize>()),
        "e" | "half" => "f2",
        "f" | "single" => "f4",
        "d" | "double" | "float" => "f8",
        "F" | "csingle" => "c8",
        "D" | "cdouble" | "complex" => "c16",
        _ => code,
    };
    let by_code = CODES.iter().find(|(candidate, _)| *candidate == code);
    let row = by_code.or_else(|| CODES.iter().find(|(_, dtype)| dtype.to_string() == code));
    row.map(|(_, dtype)| *dtype)
}

/// Parses a NumPy type string, such as `<f4` or `|S10`.
fn parse_type_string(descr: &str) -> Result<(Element, ByteOrder)> {
    let (order, code) = match descr.split_at_checked(1) {
        Some(("<", code)) => (ByteOrder::Little, code),
        Some((">", code)) => (ByteOrder::Big, code),
        Some(("|" | "=", code)) => (ByteOrder::HOST, code),
        _ => (ByteOrder::HOST, descr),
    };
    if let Some(dtype) = find_dtype(code) {
        return Ok((Element::Number(dtype), order));
    }
    // A width of 0 is rejected, since an array of any shape would then occupy 0 bytes.
    let parse_width =
        |text: &str| text.parse::<usize>().ok().filter(|width| (1..1 << 26).contains(width));
    let element = match code.split_at_checked(1) {
        Some(("c", "")) => Some(Element::Bytes(1)),
        Some(("S" | "a", rest)) => parse_width(rest).map(Element::Bytes),
        Some(("U", rest)) => parse_width(rest).map(Element::Unicode),
        Some(("O", _)) => {
            bail!(
                Unsupported,
                "the array contains pickled Python objects, which are never loaded: expected a \
                 numeric or string dtype, found {descr:?}"
            )
        }
        Some(("V", _) | ("f", "1")) => bail!(
            DType,
            "dtype {descr:?} is untyped bytes, which is how NumPy saves bfloat16 and float8"
        ),
        _ => None,
    };
    let Some(element) = element else {
        bail!(DType, "dtype {descr:?} is not supported: expected a bool, numeric or string dtype")
    };
    Ok((element, order))
}
