//! Byte counts with units.

use std::{fmt, str::FromStr};

use dlferry_bridge::{Error, Result, error};

/// A number of bytes, parsed from text such as `500`, `5e9`, `500k`, `64MiB` or `1.5 GB`.
///
/// Units are case-insensitive. `kB`, `MB`, `GB` and `TB` are powers of 1000, and the other units
/// are powers of 1024. The result is rounded down to whole bytes, and saturates at `u64::MAX`.
///
/// ```
/// use dlferry::ByteSize;
///
/// assert_eq!("1.5 kB".parse::<ByteSize>()?, ByteSize(1500));
/// assert!("-1".parse::<ByteSize>().is_err());
/// # Ok::<(), dlferry::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteSize(pub u64);

impl FromStr for ByteSize {
    type Err = Error;

    /// Parses a non-negative number with an optional unit. Other text is an `InvalidArgument`
    /// error.
    fn from_str(text: &str) -> Result<Self> {
        let make_error =
            || error!(InvalidArgument, "expected a size, such as 500MB or 2GiB, got {text:?}");
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.trim_end_matches(char::is_alphabetic).len());
        let scale: u64 = match unit {
            "" | "b" => 1,
            "k" | "kib" => 1 << 10,
            "m" | "mib" => 1 << 20,
            "g" | "gib" => 1 << 30,
            "t" | "tib" => 1 << 40,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "tb" => 1_000_000_000_000,
            _ => return Err(make_error()),
        };
        match number.trim().parse::<f64>() {
            Ok(number) if number.is_finite() && number >= 0.0 => {
                Ok(Self((number * scale as f64) as u64))
            }
            _ => Err(make_error()),
        }
    }
}

/// Formats the size with a binary unit and one decimal, such as `86.2 MiB`, or as whole bytes.
impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.checked_ilog(1024).unwrap_or(0).min(4);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
        let decimals = usize::from(power > 0);
        write!(f, "{:.decimals$} {unit}", self.0 as f64 / 1024u64.pow(power) as f64)
    }
}
