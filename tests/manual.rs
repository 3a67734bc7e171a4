//! Runs each of the manual's Rust examples in a copy of docs/example. It needs its own process,
//! because it changes the working directory.

use std::{env, error::Error, fs};

type Example = fn() -> Result<(), Box<dyn Error>>;

const EXAMPLES: &[(&str, Example)] = include!(concat!(env!("OUT_DIR"), "/examples.rs"));

#[test]
fn manual_rust_examples_run() {
    dlferry_support::load_runtime();
    assert!(EXAMPLES.len() >= 3);
    for (page, example) in EXAMPLES {
        let directory = tempfile::tempdir().unwrap();
        for file in
            dlferry_support::get_root().join("docs/example").read_dir().unwrap().map(Result::unwrap)
        {
            fs::copy(file.path(), directory.path().join(file.file_name())).unwrap();
        }
        env::set_current_dir(&directory).unwrap();
        example().unwrap_or_else(|error| panic!("{page}: {error}"));
    }
}
