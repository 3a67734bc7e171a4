//! `dlferry convert`.

use std::path::{Path, PathBuf};

use dlferry::{
    ByteSize, ConvertOptions, DType, Error, ErrorKind, ExternalData, Format, Result, SaveOptions,
    Saved, bail,
};
use serde_json::json;

use crate::{
    arguments::parsers::parse_key_value,
    console::{CommandOutput, print_warnings},
    format::format_count,
    progress::Progress,
};

#[derive(clap::Args)]
pub(crate) struct ConvertArguments {
    /// An .onnx, .pb, .npy, .npz, .safetensors or PyTorch file, an index, or a checkpoint's directory
    #[arg(value_name = "IN")]
    input_path: PathBuf,
    /// The output file, whose extension selects the format. It may be the same file as IN
    #[arg(value_name = "OUT")]
    output_path: PathBuf,
    /// Convert only the tensor with this name; may be repeated
    #[arg(long = "tensor", value_name = "NAME")]
    tensors: Vec<String>,
    /// Cast the floating-point tensors to this dtype, such as bfloat16. Overflow is an error
    #[arg(long)]
    dtype: Option<DType>,
    /// Add an entry to the metadata of IN, as in format=pt; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    metadata: Vec<(String, String)>,
    /// Maximum shard size, if OUT is an index such as model.safetensors.index.json [default: 5GB]
    #[arg(long, value_name = "SIZE")]
    shard_size: Option<ByteSize>,
    /// When to store ONNX weights as external data: auto, always (1 KiB or more) or never
    #[arg(long, value_name = "WHEN")]
    external_data: Option<ExternalData>,
    /// Do not insert the padding that aligns ONNX weights for zero-copy mapping
    #[arg(long)]
    no_align: bool,
}

pub(crate) fn run_command(arguments: &ConvertArguments) -> Result<CommandOutput> {
    let ConvertArguments { input_path, output_path, .. } = arguments;
    let progress = Progress::new();
    let options = build_options(arguments)?.progress(progress.make_byte_observer());
    let saved = dlferry::convert(input_path, output_path, &options)
        .map_err(|error| add_tensor_hint(error, arguments))?;
    drop(progress);
    print_warnings(saved.warnings());
    Ok(describe_save(output_path, &saved).with_output_file(output_path))
}

fn build_options(arguments: &ConvertArguments) -> Result<ConvertOptions> {
    if let Some(format) = Format::of(&arguments.output_path)
        && !matches!(format, Format::Onnx | Format::Pb)
        && (arguments.no_align || arguments.external_data.is_some())
    {
        bail!(
            InvalidArgument,
            "--external-data and --no-align require an .onnx or .pb output, got {format}"
        );
    }
    let mut save = SaveOptions::new()
        .align(!arguments.no_align)
        .external_data(arguments.external_data.unwrap_or_default());
    if let Some(ByteSize(bytes)) = arguments.shard_size {
        save = save.shard_size(bytes);
    }
    let mut options = ConvertOptions::new().save(save);
    if let Some(dtype) = arguments.dtype {
        options = options.dtype(dtype);
    }
    for name in &arguments.tensors {
        options = options.tensor(name);
    }
    for (key, value) in &arguments.metadata {
        options = options.metadata(key, value);
    }
    Ok(options)
}

/// Appends a hint about `--tensor` to the error for a single-tensor format with several tensors.
fn add_tensor_hint(error: Error, arguments: &ConvertArguments) -> Error {
    let is_single_tensor_format =
        matches!(Format::of(&arguments.output_path), Some(Format::Pb | Format::Npy));
    if error.kind() != ErrorKind::Name || !is_single_tensor_format || arguments.tensors.len() == 1 {
        return error;
    }
    let hint = "select one with --tensor, or write .npz or .safetensors";
    Error::new(error.kind(), format!("{error}: {hint}"))
}

fn describe_save(output_path: &Path, saved: &Saved) -> CommandOutput {
    let file = output_path.to_string_lossy();
    let data_file = saved.data_file().map(Path::to_string_lossy);
    let shards: Vec<_> = saved.shards().iter().map(|shard| shard.to_string_lossy()).collect();
    let suffix = match &data_file {
        Some(data_file) => format!(" with {data_file}"),
        None if shards.is_empty() => String::new(),
        None => format!(" in {}", format_count(shards.len(), "shard")),
    };
    let tensor_count = saved.tensor_count();
    let bytes = saved.bytes();
    let line =
        format!("{file}: {}, {}{suffix}", format_count(tensor_count, "tensor"), ByteSize(bytes));
    let json = json!({
        "file": file,
        "data_file": data_file,
        "shards": shards,
        "tensors": tensor_count,
        "bytes": bytes,
        "warnings": saved.warnings(),
    });
    CommandOutput::new(vec![line], json)
}
