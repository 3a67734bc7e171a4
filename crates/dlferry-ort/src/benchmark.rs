//! Measures a model's start-up time, latency and peak memory, on generated inputs.

use std::time::{Duration, Instant};

use dlferry_bridge::{Error, Result, Value, ValueInfo};
use dlferry_codec::{
    Model,
    proto::{GraphProto, ModelProto, ValueInfoProto},
};
use dlferry_fold::internal::find_accepted_inputs;

use crate::{Request, Session};

/// The minimum number of timed runs if only a duration is set, for a slow model.
const MIN_RUN_COUNT: usize = 5;
/// The maximum number of timed runs if only a duration is set, so that the recorded latencies do
/// not add to the peak memory of a model that is fast.
const MAX_RUN_COUNT: usize = 100_000;

/// The inputs and the length of a benchmark.
pub struct BenchmarkOptions {
    /// The inputs that are not generated.
    pub inputs: Vec<(String, Value)>,
    /// The values of named dimensions.
    pub dims: Vec<(String, i64)>,
    /// The number of runs that are not timed, after the first.
    pub warmup_count: usize,
    /// The number of timed runs, or `None` to run for `duration`.
    pub run_count: Option<usize>,
    /// The total duration of the timed runs, unless `run_count` is set.
    pub duration: Duration,
    /// The limit on each run.
    pub timeout: Option<Duration>,
}

/// The measurements of one benchmark.
pub struct Benchmark {
    /// The session that was measured.
    pub session: Session,
    /// The inputs of every run.
    pub inputs: Vec<(String, Value)>,
    /// The time to create the session.
    pub startup: Duration,
    /// The duration of the first successful run.
    pub first_run: Duration,
    /// The duration of each timed run, in ascending order. There is at least one.
    pub latencies: Vec<Duration>,
    /// The peak resident memory of the process, if the platform reports it.
    pub peak_memory_bytes: Option<u64>,
}

impl Benchmark {
    /// Calls `open_session` and runs the session repeatedly. `model` is the session's model, or
    /// `None` if dlferry cannot parse it. Inputs are then generated from their types alone.
    pub fn run(
        open_session: impl FnOnce() -> Result<Session>,
        model: Option<&Model>,
        options: &BenchmarkOptions,
    ) -> Result<Self> {
        let start = Instant::now();
        let session = open_session()?;
        let startup = start.elapsed();
        let time_run = |inputs: &[(String, Value)]| {
            let mut request =
                Request::new().inputs(inputs.iter().map(|(name, value)| (&**name, value)));
            request.timeout = options.timeout;
            let start = Instant::now();
            session.run_with(request).map(drop).map(|()| start.elapsed())
        };
        let model = match model {
            Some(model) => model,
            None => &declare_inputs(session.inputs())?,
        };
        let add_path = |error: Error| match model.path() {
            Some(path) => error.context(path.display()),
            None => error,
        };
        let (inputs, first_run) =
            find_accepted_inputs(model, &options.inputs, &options.dims, time_run)
                .map_err(add_path)?;
        (0..options.warmup_count).try_for_each(|_| time_run(&inputs).map(drop))?;

        let (min_count, max_count) =
            options.run_count.map_or((MIN_RUN_COUNT, MAX_RUN_COUNT), |count| (count.max(1), 0));
        let (start, mut latencies) = (Instant::now(), Vec::new());
        while latencies.len() < min_count
            || (latencies.len() < max_count && start.elapsed() < options.duration)
        {
            latencies.push(time_run(&inputs)?);
        }
        latencies.sort_unstable();
        let peak_memory_bytes = read_peak_memory();
        Ok(Self { session, inputs, startup, first_run, latencies, peak_memory_bytes })
    }

    /// Returns the least latency that at least `percent` percent of the runs do not exceed.
    pub fn get_percentile(&self, percent: usize) -> Duration {
        let count = self.latencies.len();
        self.latencies[(count * percent).div_ceil(100).clamp(1, count) - 1]
    }

    /// Returns the mean latency.
    pub fn compute_mean(&self) -> Duration {
        self.latencies.iter().sum::<Duration>().div_f64(self.latencies.len() as f64)
    }
}

/// Returns a model that has `inputs` and no nodes.
fn declare_inputs(inputs: &[ValueInfo]) -> Result<Model> {
    let inputs = inputs.iter().map(|input| ValueInfoProto::new(input.name(), input.value_type()));
    let graph = GraphProto::new("inputs", [], inputs.collect::<Result<Vec<_>>>()?, []);
    let opset = 21;
    Ok(Model::new(ModelProto::new(graph, opset)))
}

/// Linux's `getrusage` would include the peak of the parent process before `exec`.
#[cfg(any(target_os = "linux", target_os = "android"))]
fn read_peak_memory() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let field = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(field.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
}

#[cfg(all(unix, not(any(target_os = "linux", target_os = "android"))))]
#[allow(unsafe_code)]
fn read_peak_memory() -> Option<u64> {
    // SAFETY: the struct contains only integers, and the call fills it.
    let (status, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::getrusage(libc::RUSAGE_SELF, &mut usage), usage)
    };
    let unit_bytes = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    (status == 0).then_some(usage.ru_maxrss as u64 * unit_bytes)
}

#[cfg(windows)]
#[allow(unsafe_code)]
fn read_peak_memory() -> Option<u64> {
    /// `PROCESS_MEMORY_COUNTERS`. The first of `sizes` is `PeakWorkingSetSize`.
    #[derive(Default)]
    #[repr(C)]
    struct MemoryCounters {
        _header: [u32; 2],
        sizes: [usize; 8],
    }
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn K32GetProcessMemoryInfo(process: isize, counters: *mut MemoryCounters, len: u32) -> i32;
    }
    const CURRENT_PROCESS: isize = -1;
    let (mut counters, len) = (MemoryCounters::default(), size_of::<MemoryCounters>() as u32);
    // SAFETY: `counters` has `len` writable bytes.
    let status = unsafe { K32GetProcessMemoryInfo(CURRENT_PROCESS, &mut counters, len) };
    (status != 0).then_some(counters.sizes[0] as u64)
}

#[cfg(not(any(unix, windows)))]
fn read_peak_memory() -> Option<u64> {
    None
}
