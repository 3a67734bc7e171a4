//! Measures checkpoint loads against the safetensors crate. Prints one line of JSON per comparison
//! for `cargo xtask bench`.
#![allow(unsafe_code)]

use std::{fs::File, hint::black_box, path::Path, time::Instant};

use dlferry::{CopyPolicy, SaveOptions, Tensor, Weights};
use safetensors::SafeTensors;

/// Times `dlferry` and `peer` in alternating rounds, and prints their median seconds.
fn compare_timings<A, B>(work: &str, dlferry: impl Fn() -> A, peer: impl Fn() -> B) {
    fn time_call<T>(call: impl Fn() -> T) -> f64 {
        let start = Instant::now();
        drop(black_box(call()));
        start.elapsed().as_secs_f64()
    }
    let times: (Vec<_>, Vec<_>) = (0..11).map(|_| (time_call(&dlferry), time_call(&peer))).unzip();
    let [dlferry, peer] =
        [times.0, times.1].map(|mut times| *times.select_nth_unstable_by(5, f64::total_cmp).1);
    let row = serde_json::json!({
        "work": format!("Rust: {work}"),
        "dlferry_value": dlferry,
        "peer": "the safetensors crate",
        "peer_value": peer,
    });
    println!("{row}");
}

fn make_weights(lengths: &[usize]) -> Weights {
    let make_tensor = |(index, &len): (usize, &usize)| {
        (format!("w{index}"), Tensor::from_vec(vec![index as f32; len], &[len as i64]).unwrap())
    };
    Weights::new(lengths.iter().enumerate().map(make_tensor)).unwrap()
}

fn load_with_dlferry(path: &Path) -> Vec<Tensor> {
    let weights = Weights::open(path).unwrap();
    weights.names().map(|name| weights.tensor(name, CopyPolicy::IfNeeded).unwrap()).collect()
}

fn load_with_safetensors(path: &Path) -> Vec<Vec<u8>> {
    // SAFETY: nothing modifies the file while it is mapped.
    let mapping = unsafe { memmap2::Mmap::map(&File::open(path).unwrap()) }.unwrap();
    let tensors = SafeTensors::deserialize(&mapping).unwrap();
    tensors.iter().map(|(_, view)| view.data().to_vec()).collect()
}

fn main() {
    let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = directory.path().join("weights.safetensors");
    // The element counts of SmolLM2-135M.
    let layer = [1, 1, 576, 576, 192, 192, 1536, 1536, 1536].map(|row_count| row_count * 576);
    let large = [vec![49152 * 576], layer.repeat(30), vec![576]].concat();
    for (title, lengths) in
        [("513 MiB in 272 tensors", large), ("20,000 tiny tensors", vec![64; 20_000])]
    {
        make_weights(&lengths).save(&path).unwrap();
        compare_timings(
            &format!("load a checkpoint of {title}"),
            || load_with_dlferry(&path),
            || load_with_safetensors(&path),
        );
    }

    let index = directory.path().join("model.safetensors.index.json");
    make_weights(&[1 << 18; 200]).save_with(&index, SaveOptions::new().shard_size(1)).unwrap();
    compare_timings(
        "load one tensor of 1 MiB out of 200 shards",
        || Weights::open(&index).unwrap().tensor("w100", CopyPolicy::IfNeeded).unwrap(),
        || {
            let json: serde_json::Value =
                serde_json::from_slice(&std::fs::read(&index).unwrap()).unwrap();
            let shard = json["weight_map"]["w100"].as_str().unwrap();
            load_with_safetensors(&directory.path().join(shard))
        },
    );
}
