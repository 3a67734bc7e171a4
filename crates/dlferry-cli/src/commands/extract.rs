//! `dlferry extract`.

use std::path::{Path, PathBuf};

use dlferry::{
    ByteSize, ExternalData, Model, Result, SaveOptions, ValueInfo,
    fold::{self, Extraction},
};
use serde_json::json;

use crate::{
    arguments::parsers::split_value_names,
    console::{CommandOutput, print_warnings},
    format::{format_count, format_data_file, format_table},
    json::serialize_value_info,
};

#[derive(clap::Args)]
pub(crate) struct ExtractArguments {
    /// The .onnx file
    #[arg(value_name = "IN")]
    input_path: PathBuf,
    /// The output file for the extracted subgraph
    #[arg(value_name = "OUT")]
    output_path: PathBuf,
    /// A value to use as an input; may be repeated or comma-separated [default: the required model
    /// inputs]
    #[arg(long, value_name = "NAME")]
    from: Vec<String>,
    /// A value to use as an output; may be repeated or comma-separated [default: the model's
    /// outputs]
    #[arg(long, value_name = "NAME")]
    to: Vec<String>,
    /// When to store weights as external data: auto, always (1 KiB or more) or never
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    external_data: ExternalData,
}

pub(crate) fn run_command(arguments: &ExtractArguments) -> Result<CommandOutput> {
    let model = Model::open(&arguments.input_path)?;
    let from = split_value_names(&model, &arguments.from);
    let to = split_value_names(&model, &arguments.to);
    let Extraction { model: submodel, mut warnings, .. } = fold::extract(&model, &from, &to)?;
    let saved = submodel
        .save(&arguments.output_path, SaveOptions::new().external_data(arguments.external_data))?;
    warnings.extend_from_slice(saved.warnings());
    print_warnings(&warnings);

    let (inputs, outputs) = (submodel.inputs(), submodel.outputs());
    let make_row = |role: &str, info: &ValueInfo| {
        [role.into(), info.name().into(), info.value_type().to_string()]
    };
    let input_rows = inputs.iter().map(|info| make_row("input", info));
    let output_rows = outputs.iter().map(|info| make_row("output", info));
    let mut lines = format_table(input_rows.chain(output_rows));
    let node_count = submodel.nodes().count();
    let total = format_count(model.nodes().count(), "node");
    lines.push(format!("{node_count} of {total}, {}", ByteSize(saved.bytes())));
    lines.extend(saved.data_file().map(format_data_file));
    let json = json!({
        "inputs": inputs.iter().map(serialize_value_info).collect::<Vec<_>>(),
        "outputs": outputs.iter().map(serialize_value_info).collect::<Vec<_>>(),
        "nodes": node_count,
        "bytes": saved.bytes(),
        "warnings": warnings,
        "data_file": saved.data_file().map(Path::to_string_lossy),
    });
    Ok(CommandOutput::new(lines, json).with_output_file(&arguments.output_path))
}
