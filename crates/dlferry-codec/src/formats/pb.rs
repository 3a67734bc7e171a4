//! A `.pb` file, which contains one ONNX value or a model.

use dlferry_bridge::{CopyPolicy, Result, Value, ValueType};

use super::{
    contents::{Contents, Item, TensorSource},
    detect, onnx,
};
use crate::{
    SaveOptions, Saved, ValueFile,
    io::{DataFiles, Payload, Target},
    proto::{StringStringEntryProto, find::collect_metadata},
};

impl TensorSource for ValueFile {
    fn value_type(&self) -> Result<ValueType> {
        match self.tensor() {
            Ok(stored) => stored.message.get_value_type(),
            // A container's file does not store its whole type.
            Err(_) => Ok(ValueType::Unknown),
        }
    }

    fn read(&self, copy: CopyPolicy) -> Result<Value> {
        self.read_value(copy)
    }

    fn get_raw_payload(&self) -> Result<Option<Payload>> {
        self.tensor().map_or(Ok(None), |stored| stored.message.get_raw_payload(stored.files))
    }
}

pub(super) fn read_file(file: Payload, files: &DataFiles) -> Result<Contents> {
    if detect::parse_model(file.bytes()).is_some() {
        return onnx::read_file(file, files);
    }
    let value = ValueFile::decode(file.bytes(), &ValueType::Unknown, files)?;
    // `tensor` fails for a container.
    value.tensor()?;
    Ok(to_contents(value))
}

/// Reads a file that is not a model, and may contain a container of the `declared` type.
pub(crate) fn read_value_file(
    file: Payload,
    files: &DataFiles,
    declared: &ValueType,
) -> Result<Contents> {
    ValueFile::decode(file.bytes(), declared, files).map(to_contents)
}

fn to_contents(value: ValueFile) -> Contents {
    let tensor = value.tensor().ok().and_then(|stored| stored.proto());
    let metadata = tensor.map(|tensor| collect_metadata(&tensor.metadata_props));
    Contents::new(vec![Item::new(value.name(), value)], metadata.unwrap_or_default())
}

pub(super) fn write_file(
    contents: &Contents,
    target: &Target,
    options: &SaveOptions,
) -> Result<Saved> {
    let path = target.path();
    let item = contents.get_only_item(Some(path))?;
    let value = contents.read_to_host(item)?;
    let mut file = ValueFile::new(&item.name, &value, &ValueType::Unknown)
        .map_err(|error| error.context(path.display()))?;
    if !contents.metadata.is_empty() {
        let make_entry =
            |(key, value): (&String, &String)| StringStringEntryProto::new(&**key, &**value);
        *file.metadata_mut()? = contents.metadata.iter().map(make_entry).collect();
    }
    file.with_input_files(&contents.files).save(path, options.clone())
}
