//! Decodes the binary pickle protocols to a graph of inert objects. A call is recorded, not made.
//!
//! serde-pickle has no persistent IDs, through which a checkpoint references its storages.

use std::borrow::Cow;

use dlferry_bridge::{Error, Result, bail, error};

use super::globals::{Global, resolve_global};

/// The limit on objects, memo entries and stack entries. A tensor takes about 20 objects.
const MAX_OBJECTS: usize = 1 << 24;

/// An index into [`Pickle::objects`]. Objects may be shared, and may form cycles.
pub(super) type ObjectId = usize;

pub(super) enum Object<'a> {
    Int(i64),
    /// The JSON text of `None`, a bool, a float or a large integer, as Python's `json` reads it.
    Literal(Cow<'a, str>),
    /// A string, or bytes that are decoded as Latin-1.
    Text(Cow<'a, str>),
    /// A list, tuple or set.
    List(Vec<ObjectId>),
    /// Alternating keys and values.
    Dict(Vec<ObjectId>),
    /// A global, with its name.
    Global(Global, Cow<'a, str>),
    PersistentId(ObjectId),
    Call(Box<Call>),
}

pub(super) struct Call {
    pub function: Global,
    pub arguments: ObjectId,
    /// The alternating keys and values that were assigned to the result.
    pub entries: Vec<ObjectId>,
    /// The attributes that were set on the result.
    pub state: Option<ObjectId>,
}

pub(super) struct Pickle<'a> {
    pub objects: Vec<Object<'a>>,
    pub root: ObjectId,
    /// The encoded size in bytes.
    pub len: usize,
}

impl<'a> Pickle<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut decoder = Decoder { rest: bytes, ..Decoder::default() };
        loop {
            let offset = bytes.len() - decoder.rest.len();
            let root = decoder.decode_instruction();
            match root.map_err(|error| error.context(format_args!("data.pkl, byte {offset}")))? {
                Some(root) => return Ok(Self { objects: decoder.objects, root, len: bytes.len() }),
                None => decoder.check_limit(0)?,
            }
        }
    }
}

#[derive(Default)]
struct Decoder<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<ObjectId>,
    /// The length of `stack` at each open MARK.
    marks: Vec<usize>,
    memo: Vec<Option<ObjectId>>,
}

fn make_syntax_error(expected: &str) -> Error {
    error!(Malformed, "the pickle is corrupt or truncated: expected {expected}")
}

impl<'a> Decoder<'a> {
    /// Decodes one instruction, and returns the root object if it is STOP. The comments have the
    /// opcode names of Python's `pickletools`.
    fn decode_instruction(&mut self) -> Result<Option<ObjectId>> {
        let [opcode] = self.read_array()?;
        match opcode {
            b'.' => return self.pop().map(Some),        // STOP
            0x80 => self.read_bytes(1).map(drop)?,      // PROTO
            0x95 => self.read_bytes(8).map(drop)?,      // FRAME
            b'(' => self.marks.push(self.stack.len()),  // MARK
            b'0' => self.pop().map(drop)?,              // POP
            b'1' => self.pop_to_mark().map(drop)?,      // POP_MARK
            0x94 => self.memoize_top(self.memo.len())?, // MEMOIZE
            // BINPUT, LONG_BINPUT
            b'q' | b'r' => {
                let index = self.read_unsigned(if opcode == b'q' { 1 } else { 4 })?;
                self.memoize_top(index)?;
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let index = self.read_unsigned(if opcode == b'h' { 1 } else { 4 })?;
                let id = self.memo.get(index).copied().flatten();
                self.stack.push(id.ok_or_else(|| make_syntax_error("a defined memo index"))?);
            }
            // APPEND, APPENDS, ADDITEMS
            b'a' | b'e' | 0x90 => {
                let items = if opcode == b'a' { self.pop_items(1) } else { self.pop_to_mark() }?;
                match self.get_top()? {
                    Object::List(list) => list.extend(items),
                    _ => return Err(make_syntax_error("a list to append to")),
                }
            }
            // SETITEM, SETITEMS
            b's' | b'u' => {
                let items = if opcode == b's' { self.pop_items(2) } else { self.pop_to_mark() }?;
                match (self.get_top()?, items.len() % 2) {
                    (Object::Dict(entries), 0) => entries.extend(items),
                    (Object::Call(call), 0) if call.function == Global::Mapping => {
                        call.entries.extend(items);
                    }
                    _ => return Err(make_syntax_error("a dict, and pairs of keys and values")),
                }
            }
            // BUILD
            b'b' => match (self.pop()?, self.get_top()?) {
                (state, Object::Call(call)) if call.function == Global::Mapping => {
                    call.state = Some(state);
                }
                _ => return Err(make_syntax_error("an OrderedDict to set attributes on")),
            },
            _ => {
                let object = self.decode_object(opcode)?;
                self.stack.push(self.objects.len());
                self.objects.push(object);
            }
        }
        Ok(None)
    }

    /// Decodes an instruction that creates an object.
    fn decode_object(&mut self, opcode: u8) -> Result<Object<'a>> {
        Ok(match opcode {
            b'N' => Object::Literal("null".into()),             // NONE
            0x88 => Object::Literal("true".into()),             // NEWTRUE
            0x89 => Object::Literal("false".into()),            // NEWFALSE
            b'K' => Object::Int(self.read_unsigned(1)? as i64), // BININT1
            b'M' => Object::Int(self.read_unsigned(2)? as i64), // BININT2
            b'J' => decode_integer(self.read_bytes(4)?)?,       // BININT
            0x8A => decode_integer(self.read_counted(1)?)?,     // LONG1
            b'G' => format_float(f64::from_be_bytes(self.read_array()?)), // BINFLOAT
            0x8C => Object::Text(decode_utf8(self.read_counted(1)?)?.into()), // SHORT_BINUNICODE
            b'X' => Object::Text(decode_utf8(self.read_counted(4)?)?.into()), // BINUNICODE
            b'C' => decode_latin1(self.read_counted(1)?),       // SHORT_BINBYTES
            b'B' => decode_latin1(self.read_counted(4)?),       // BINBYTES
            0x96 => decode_latin1(self.read_counted(8)?),       // BYTEARRAY8
            b']' | b')' | 0x8F => Object::List(Vec::new()), // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            b't' | 0x91 => Object::List(self.pop_to_mark()?), // TUPLE, FROZENSET
            0x85..=0x87 => Object::List(self.pop_items(usize::from(opcode - 0x84))?), // TUPLE1 to 3
            b'}' => Object::Dict(Vec::new()),               // EMPTY_DICT
            b'Q' => Object::PersistentId(self.pop()?),      // BINPERSID
            // INT and LONG, which protocol 1 uses for bools and large integers
            b'I' | b'L' => match self.read_line()?.trim_end_matches('L') {
                "00" => Object::Literal("false".into()),
                "01" => Object::Literal("true".into()),
                digits => parse_integer(digits)?,
            },
            // GLOBAL
            b'c' => {
                let (module, name) = (self.read_line()?, self.read_line()?);
                Object::Global(resolve_global(module, name)?, name.into())
            }
            // STACK_GLOBAL
            0x93 => match [self.pop()?, self.pop()?].map(|id| &self.objects[id]) {
                [Object::Text(name), Object::Text(module)] => {
                    Object::Global(resolve_global(module, name)?, name.clone())
                }
                _ => return Err(make_syntax_error("the module and name of a global")),
            },
            // REDUCE
            b'R' => {
                let (arguments, callable) = (self.pop()?, self.pop()?);
                let Object::Global(function, _) = self.objects[callable] else {
                    return Err(make_syntax_error("a global to call"));
                };
                Object::Call(Box::new(Call { function, arguments, entries: vec![], state: None }))
            }
            _ => bail!(
                Unsupported,
                "pickle opcode {opcode:#04x} is not supported: expected one that torch.save writes \
                 for a state dict"
            ),
        })
    }

    /// Fails if `index` or the length of a table exceeds [`MAX_OBJECTS`].
    fn check_limit(&self, index: usize) -> Result<()> {
        if index.max(self.objects.len()).max(self.stack.len() + self.marks.len()) > MAX_OBJECTS {
            bail!(Limit, "the pickle exceeds the limit of {MAX_OBJECTS} objects");
        }
        Ok(())
    }

    fn memoize_top(&mut self, index: usize) -> Result<()> {
        self.check_limit(index)?;
        // A pickler assigns consecutive indices, from 0 or 1.
        if index > self.memo.len() + 1 {
            return Err(make_syntax_error("consecutive memo indices"));
        }
        self.memo.resize(self.memo.len().max(index + 1), None);
        self.memo[index] = self.stack.last().copied();
        Ok(())
    }

    fn get_top(&mut self) -> Result<&mut Object<'a>> {
        let id = self.stack.last().ok_or_else(|| make_syntax_error("an operand"))?;
        Ok(&mut self.objects[*id])
    }

    fn pop(&mut self) -> Result<ObjectId> {
        self.stack.pop().ok_or_else(|| make_syntax_error("an operand"))
    }

    fn pop_items(&mut self, count: usize) -> Result<Vec<ObjectId>> {
        let start = self.stack.len().checked_sub(count);
        Ok(self.stack.drain(start.ok_or_else(|| make_syntax_error("an operand"))?..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<ObjectId>> {
        let count = self.marks.pop().and_then(|start| self.stack.len().checked_sub(start));
        self.pop_items(count.ok_or_else(|| make_syntax_error("a preceding MARK"))?)
    }

    fn read_bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = self.rest.split_off(..len);
        bytes.ok_or_else(|| make_syntax_error(&format!("{len} more bytes")))
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.read_bytes(N)?.try_into().expect("`read_bytes` returns N bytes"))
    }

    /// Reads a little-endian integer of `width` bytes, and saturates it to `usize`.
    fn read_unsigned(&mut self, width: usize) -> Result<usize> {
        let bytes = self.read_bytes(width)?.iter();
        Ok(bytes.rfold(0usize, |value, byte| value.saturating_mul(256) | usize::from(*byte)))
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    fn read_counted(&mut self, width: usize) -> Result<&'a [u8]> {
        let len = self.read_unsigned(width)?;
        self.read_bytes(len)
    }

    fn read_line(&mut self) -> Result<&'a str> {
        let len = self.rest.iter().position(|byte| *byte == b'\n');
        let len = len.ok_or_else(|| make_syntax_error("a newline"))?;
        decode_utf8(&self.read_bytes(len + 1)?[..len])
    }
}

fn decode_utf8(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| make_syntax_error("a UTF-8 string"))
}

fn decode_latin1(bytes: &[u8]) -> Object<'_> {
    Object::Text(encoding_rs::mem::decode_latin1(bytes))
}

/// Decodes a little-endian two's complement integer. The state of a random number generator has
/// unsigned integers of 128 bits, which take 17 bytes.
fn decode_integer(bytes: &[u8]) -> Result<Object<'static>> {
    let is_negative = bytes.last().is_some_and(|byte| *byte >= 0x80);
    let digits = bytes.strip_suffix(&[0]).unwrap_or(bytes);
    if digits.len() > 16 {
        bail!(Limit, "an integer of {} bytes exceeds the limit of 128 bits", bytes.len());
    }
    let sign_bits = if is_negative { u128::MAX } else { 0 };
    let bits = digits.iter().rfold(sign_bits, |value, byte| (value << 8) | u128::from(*byte));
    Ok(match i64::try_from(bits as i128) {
        Ok(value) if (value < 0) == is_negative => Object::Int(value),
        _ if is_negative => Object::Literal((bits as i128).to_string().into()),
        _ => Object::Literal(bits.to_string().into()),
    })
}

/// Parses a decimal integer, which has the same limit as in [`decode_integer`].
fn parse_integer(digits: &str) -> Result<Object<'static>> {
    if let Ok(value) = digits.parse() {
        return Ok(Object::Int(value));
    }
    let text = digits.parse::<i128>().map(|value| value.to_string());
    let text = text.or_else(|_| digits.parse::<u128>().map(|value| value.to_string()));
    let text = text.map_err(|_| make_syntax_error("an integer of at most 128 bits"))?;
    Ok(Object::Literal(text.into()))
}

fn format_float(value: f64) -> Object<'static> {
    Object::Literal(format!("{value:?}").replace("inf", "Infinity").into())
}
