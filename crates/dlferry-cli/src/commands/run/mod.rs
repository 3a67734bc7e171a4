//! `dlferry run`.

mod test_data;

use std::{
    ffi::OsString,
    fs,
    path::{self, Path, PathBuf},
    time::Duration,
};

use dlferry::{
    Error, Format, Model, Result, SaveOptions, Session, ValueFile, ValueInfo, Weights,
    fold::{self, Tolerance},
};
use dlferry_ort::internal::flatten_outputs;
use serde_json::{Value as Json, json};

use self::test_data::run_test_data;
use crate::{
    arguments::{
        inputs::load_inputs,
        parsers::{parse_timeout, parse_tolerance, split_value_names},
    },
    commands::session::{SessionFlags, run_session},
    console::{CommandOutput, print_warnings},
    format::{format_preview, format_table},
    json::{merge_objects, serialize_value},
};

#[derive(clap::Args)]
pub(crate) struct RunArguments {
    /// The .onnx file
    model: PathBuf,
    /// An input. NAME= is optional if FILE stores the name or the model has a single input
    #[arg(short, long = "input", value_name = "NAME=FILE")]
    inputs: Vec<OsString>,
    /// Return this value of the main graph instead of the model's outputs; may be repeated
    #[arg(long = "output", value_name = "NAME")]
    outputs: Vec<String>,
    /// Write output_0.pb, output_1.pb, ... to DIR, in the order of --output or of the graph's
    /// outputs. A name that ends in .npz, .safetensors or .npy is one file of all outputs instead
    #[arg(short, long = "output-dir", value_name = "DIR")]
    output_dir: Option<PathBuf>,
    /// Run on input_N.pb and compare with output_N.pb, in DIR or in each DIR/test_data_set_N
    #[arg(long, value_name = "DIR", conflicts_with_all = ["inputs", "outputs", "output_dir"])]
    test_data: Option<PathBuf>,
    /// The relative tolerance of --test-data
    #[arg(long, default_value = "1e-3", requires = "test_data", value_parser = parse_tolerance)]
    rtol: f64,
    /// The absolute tolerance of --test-data
    #[arg(long, default_value = "1e-7", requires = "test_data", value_parser = parse_tolerance)]
    atol: f64,
    /// Cancel the run and fail after this duration, such as 2.5 or 500ms
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    session: SessionFlags,
}

pub(crate) fn run_command(arguments: &RunArguments) -> Result<CommandOutput> {
    let (session, accepted_inputs) = if arguments.outputs.is_empty() {
        let session = arguments.session.open_session(&arguments.model)?;
        let declared = session.inputs().to_vec();
        (session, AcceptedInputs { declared, unused_names: Vec::new() })
    } else {
        open_subgraph_session(arguments)?
    };
    let mut output = match &arguments.test_data {
        Some(directory) => {
            let tolerance = Tolerance::new(arguments.rtol, arguments.atol)?;
            run_test_data(&session, directory, &tolerance, arguments.timeout)?
        }
        None => run_session_on_inputs(&session, &accepted_inputs, arguments)?,
    };
    arguments.session.finish_session(&session, &mut output)?;
    Ok(output)
}

/// The inputs that `--input` may name. They are those of the full model, even with `--output`.
struct AcceptedInputs {
    declared: Vec<ValueInfo>,
    /// Inputs that the extracted subgraph does not use, including those with an initializer.
    unused_names: Vec<String>,
}

/// Creates a session for the subgraph that computes the values named by `--output`.
fn open_subgraph_session(arguments: &RunArguments) -> Result<(Session, AcceptedInputs)> {
    let model = arguments.session.open_model(&arguments.model)?;
    // Extraction warnings are ignored, because they apply only to a saved model.
    let submodel =
        fold::extract(&model, &[], &split_value_names(&model, &arguments.outputs))?.model;
    let list_input_names = |model: &Model| -> Vec<String> {
        let inputs = model.proto().graph.iter().flat_map(|graph| &graph.input);
        inputs.filter_map(|input| Some(input.name.as_ref()?.to_string())).collect()
    };
    let mut unused_names = list_input_names(&model);
    let used_names = list_input_names(&submodel);
    unused_names.retain(|name| !used_names.contains(name));
    let session = arguments.session.create_session(&submodel)?;
    Ok((session, AcceptedInputs { declared: model.inputs(), unused_names }))
}

/// Returns whether the argument of `--output-dir` names one file for all outputs.
fn is_archive_path(path: &Path) -> bool {
    let is_directory = path.is_dir() || path.to_string_lossy().ends_with(path::is_separator);
    !is_directory
        && matches!(Format::of(path), Some(Format::Npz | Format::Safetensors | Format::Npy))
}

/// Runs `session` once on the `--input` files, and writes the outputs to `--output-dir`, if set.
fn run_session_on_inputs(
    session: &Session,
    accepted_inputs: &AcceptedInputs,
    arguments: &RunArguments,
) -> Result<CommandOutput> {
    let mut inputs = load_inputs(&accepted_inputs.declared, &arguments.inputs)?;
    inputs.retain(|(name, _)| !accepted_inputs.unused_names.contains(name));
    let archive = arguments.output_dir.as_deref().filter(|path| is_archive_path(path));
    let output_directory = arguments.output_dir.as_deref().filter(|_| archive.is_none());
    if let Some(directory) = output_directory {
        fs::create_dir_all(directory).map_err(|cause| Error::io(directory, cause))?;
    }
    let outputs = run_session(session, &inputs, arguments.timeout)
        .map_err(|error| error.context(arguments.model.display()))?;
    if let Some(path) = archive {
        print_warnings(Weights::new(flatten_outputs(&outputs)?)?.save(path)?.warnings());
    }
    let mut rows = Vec::new();
    let mut output_objects = Vec::new();
    for (index, ((name, value), info)) in outputs.iter().zip(session.outputs()).enumerate() {
        let path = output_directory.map(|directory| directory.join(format!("output_{index}.pb")));
        if let Some(path) = &path {
            let file = ValueFile::new(name, value, info.value_type())?;
            print_warnings(file.save(path, SaveOptions::new())?.warnings());
        }
        let file = path.as_deref().or(archive).map(|path| path.display().to_string());
        rows.push([
            name.into(),
            value.to_string(),
            format_preview(value),
            file.clone().unwrap_or_default(),
        ]);
        output_objects
            .push(merge_objects(json!({"name": name, "file": file}), serialize_value(value)));
    }
    // ONNX Runtime does not support strides, so the run copies a Fortran-order array.
    let inputs = inputs.iter().map(|(name, value)| {
        let zero_copy = value.as_tensor().is_ok_and(|tensor| tensor.is_contiguous());
        json!({"name": name, "zero_copy": zero_copy})
    });
    let inputs: Json = inputs.collect();
    let lines = format_table(rows).into_iter().map(|line| line.trim_start().into()).collect();
    Ok(CommandOutput::new(lines, json!({"inputs": inputs, "outputs": output_objects})))
}
