//! `dlferry inspect`.

mod lists;
mod model;
mod tensors;

use std::path::PathBuf;

use dlferry::{Format, Model, Result};

use crate::console::CommandOutput;

#[derive(clap::Args)]
pub(crate) struct InspectArguments {
    /// A model, a tensor file, the index of a sharded checkpoint, or a checkpoint's directory
    file: PathBuf,
    /// List every tensor, instead of summarizing a long list
    #[arg(long)]
    all: bool,
}

pub(crate) fn run_command(arguments: &InspectArguments) -> Result<CommandOutput> {
    let path = &dlferry::find_checkpoint(&arguments.file)?;
    let inspect_model =
        || Model::open(path).map(|model| model::describe_model(path, &model, arguments.all));
    let inspect_value = || tensors::describe_value(path);
    // A protobuf file is parsed both as a model and as a value. The extension selects the order,
    // and the first error is reported if both attempts fail.
    match Format::detect(path) {
        // A stream can be read only once.
        Some(Format::Pb) if !path.is_file() => inspect_value(),
        Some(Format::Onnx) | None if !path.is_file() => inspect_model(),
        Some(Format::Pb) => inspect_value().or_else(|error| inspect_model().map_err(|_| error)),
        Some(Format::Onnx) | None => {
            inspect_model().or_else(|error| inspect_value().map_err(|_| error))
        }
        Some(Format::Npy) => tensors::describe_array(path),
        Some(_) => tensors::describe_checkpoint(path, arguments.all),
    }
}
