//! Turns the Rust blocks of the README and the docs into functions, for `tests/manual.rs`.

use std::{env, fmt::Write, fs, path::PathBuf};

fn main() {
    println!("cargo::rerun-if-changed=README.md\ncargo::rerun-if-changed=docs");
    let docs = fs::read_dir("docs").unwrap().map(|entry| entry.unwrap().path());
    let pages = docs.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let mut code = String::from("&[\n");
    for page in pages.chain(["README.md".into()]) {
        for block in fs::read_to_string(&page).unwrap().split("```rust\n").skip(1) {
            let body = block.split("```").next().unwrap();
            writeln!(code, "({page:?}, || {{\n{body}Ok(())\n}}),").unwrap();
        }
    }
    fs::write(PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("examples.rs"), code + "]")
        .unwrap();
}
