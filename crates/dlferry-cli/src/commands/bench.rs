//! `dlferry bench`.

use std::{ffi::OsString, num::NonZeroUsize, path::PathBuf, time::Duration};

use dlferry::{ByteSize, Result};
use dlferry_ort::internal::{Benchmark, BenchmarkOptions};
use serde_json::{Map, Value as Json, json};

use crate::{
    arguments::{
        dims::{DimsArgument, parse_dims, resolve_dims},
        inputs::load_inputs,
        parsers::parse_timeout,
    },
    commands::session::SessionFlags,
    console::CommandOutput,
    format::{format_count, format_table},
    json::{merge_objects, serialize_value},
};

/// The reported latencies, each with its percentile.
const PERCENTILES: [(&str, usize); 5] =
    [("min", 0), ("p50", 50), ("p90", 90), ("p99", 99), ("max", 100)];

#[derive(clap::Args)]
pub(crate) struct BenchArguments {
    /// The .onnx file
    model: PathBuf,
    /// Set named input dimensions, as in batch=1,length=128. An unnamed one is `INPUT.shape[AXIS]`
    #[arg(long = "dim", alias = "dims", value_name = "NAME=N", value_parser = parse_dims)]
    dims: Vec<DimsArgument>,
    /// An input to use instead of generated data, in the syntax of `run --input`
    #[arg(short, long = "input", value_name = "NAME=FILE")]
    inputs: Vec<OsString>,
    /// Time exactly N runs, instead of running for --duration
    #[arg(long, value_name = "N", conflicts_with = "duration")]
    runs: Option<NonZeroUsize>,
    /// Time runs for this long, such as 10 or 500ms, but at least 5 and at most 100,000 of them
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_timeout)]
    duration: Duration,
    /// Number of runs after the first that are not timed
    #[arg(long, value_name = "N", default_value = "2")]
    warmup: usize,
    /// Cancel a run and fail after this duration, such as 2.5 or 500ms
    #[arg(long, value_name = "SECONDS", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    session: SessionFlags,
}

pub(crate) fn run_command(arguments: &BenchArguments) -> Result<CommandOutput> {
    let BenchArguments { model: path, session: flags, .. } = arguments;
    let model = flags.prepare_load(path)?;
    let declared_inputs = model.as_ref().map(|model| model.inputs()).unwrap_or_default();
    let dims = resolve_dims(&arguments.dims, model.as_ref().as_slice());
    let options = BenchmarkOptions {
        inputs: load_inputs(&declared_inputs, &arguments.inputs)?,
        dims: dims.into_iter().cloned().collect(),
        warmup_count: arguments.warmup,
        run_count: arguments.runs.map(NonZeroUsize::get),
        duration: arguments.duration,
        timeout: arguments.timeout,
    };
    let benchmark = Benchmark::run(|| flags.open_prepared_session(path), model.as_ref(), &options)?;
    let mut output = CommandOutput::new(format_lines(&benchmark), serialize_benchmark(&benchmark));
    flags.finish_session(&benchmark.session, &mut output)?;
    Ok(output)
}

fn list_latencies(benchmark: &Benchmark) -> impl Iterator<Item = (&'static str, Duration)> {
    let percentiles = PERCENTILES.map(|(name, percent)| (name, benchmark.get_percentile(percent)));
    percentiles.into_iter().chain([("mean", benchmark.compute_mean())])
}

fn format_lines(benchmark: &Benchmark) -> Vec<String> {
    let format_row = |(name, duration): (&str, Duration)| [name.into(), format!("{duration:.2?}")];
    let inputs = benchmark.inputs.iter().map(|(name, value)| [name.clone(), value.to_string()]);
    let mut lines = vec!["inputs".into()];
    lines.extend(format_table(inputs));
    lines.push(format!("start-up: {:.2?}", benchmark.startup));
    lines.push(format!("first run: {:.2?}", benchmark.first_run));
    lines.push(format!("latency of {}", format_count(benchmark.latencies.len(), "run")));
    lines.extend(format_table(list_latencies(benchmark).map(format_row)));
    lines
        .extend(benchmark.peak_memory_bytes.map(|peak| format!("peak memory: {}", ByteSize(peak))));
    lines
}

fn serialize_benchmark(benchmark: &Benchmark) -> Json {
    let serialize_input =
        |(name, value): &(String, _)| merge_objects(json!({"name": name}), serialize_value(value));
    let latencies = list_latencies(benchmark);
    let latencies = latencies.map(|(name, latency)| (name.into(), latency.as_secs_f64().into()));
    json!({
        "inputs": benchmark.inputs.iter().map(serialize_input).collect::<Json>(),
        "startup_seconds": benchmark.startup.as_secs_f64(),
        "first_run_seconds": benchmark.first_run.as_secs_f64(),
        "runs": benchmark.latencies.len(),
        "latency_seconds": latencies.collect::<Map<_, _>>(),
        "peak_memory_bytes": benchmark.peak_memory_bytes,
    })
}
