//! Loads and saves files of one value, in any format.

use std::path::Path;

use dlferry_bridge::{CopyPolicy, Result, Tensor, Value, ValueType, bail};

use crate::{Format, SaveOptions, Saved, Weights, io::ReadMode};

/// Loads a file that contains one numeric tensor. An unknown extension is read as `.pb`.
///
/// The tensor owns its memory. With [`CopyPolicy::Never`] it is a read-only mapping of the file.
///
/// # Errors
/// The errors of [`load_value`], and `DType` if the value is not a numeric tensor.
pub fn load_tensor(path: impl AsRef<Path>, copy: CopyPolicy) -> Result<Tensor> {
    let weights =
        Weights::open_values_in_mode(path.as_ref(), &ValueType::Unknown, ReadMode::Transient)?;
    weights.tensor(weights.get_only_name()?, copy)
}

/// Loads a file that contains one tensor, string tensor or sequence. A map or an optional requires
/// [`ValueFile`](crate::ValueFile) and its declared type.
///
/// # Errors
/// `InvalidArgument` unless the file has exactly one value, and the errors of [`Weights::open`] and
/// [`Weights::get`].
pub fn load_value(path: impl AsRef<Path>, copy: CopyPolicy) -> Result<Value> {
    let weights =
        Weights::open_values_in_mode(path.as_ref(), &ValueType::Unknown, ReadMode::Transient)?;
    weights.get(weights.get_only_name()?, copy)
}

/// Saves `tensor` directly from its memory. An unknown extension is written as `.pb`, in which an
/// empty `name` is omitted and a tensor above 2 GiB gets a data file.
///
/// # Errors
/// The errors of [`Weights::save`].
pub fn save_tensor(tensor: &Tensor, path: impl AsRef<Path>, name: &str) -> Result<Saved> {
    save_value(&tensor.clone().into(), path, name)
}

/// Saves a tensor, a string tensor or a sequence, like [`save_tensor`].
///
/// # Errors
/// The errors of [`Weights::save`], and `DType` for a map or an absent optional. A `.pb` file does
/// not record those types, so they require [`ValueFile`](crate::ValueFile) with a declared type.
pub fn save_value(value: &Value, path: impl AsRef<Path>, name: &str) -> Result<Saved> {
    if matches!(value, Value::None | Value::Map(_)) {
        let path = path.as_ref().display();
        bail!(
            DType,
            "{path}: a map or an absent optional needs its declared type: use ValueFile \
             for {value}"
        );
    }
    let format = Format::of(&path).unwrap_or(Format::Pb);
    Weights::new([(name, value.clone())])?.save_as(path.as_ref(), format, &SaveOptions::new())
}
