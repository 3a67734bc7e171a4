//! Generates the codec's messages and enums from `proto/onnx.proto`, and the C header.

use std::{collections::HashMap, env, fmt::Write, fs, path::Path};

use anyhow::{Result, bail, ensure};
use protox::prost_reflect::{EnumDescriptor, FieldDescriptor, Kind, MessageDescriptor};

const GENERATED: &str = "crates/dlferry-codec/src/proto/generated.rs";
const HEADER: &str = "crates/dlferry-capi/include/dlferry.h";

/// Leading comments, keyed by the descriptor path of the item that they document.
type Comments = HashMap<Vec<i32>, String>;

/// Writes the generated files. With `--check`, fails if one is stale instead.
fn main() -> Result<()> {
    let check = env::args().any(|argument| argument == "--check");
    for (name, expected) in [(GENERATED, generate_messages()?), (HEADER, generate_header()?)] {
        let path = get_workspace_root().join(name);
        if check {
            let stale = fs::read_to_string(&path)?.replace("\r\n", "\n") != expected;
            ensure!(!stale, "{name} is stale: run `cargo xtask codegen`");
        } else {
            fs::write(path, expected)?;
        }
    }
    Ok(())
}

/// Returns the workspace's root directory.
fn get_workspace_root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

fn generate_header() -> Result<String> {
    let directory = get_workspace_root().join("crates/dlferry-capi");
    let config =
        cbindgen::Config::from_file(directory.join("cbindgen.toml")).map_err(anyhow::Error::msg)?;
    let builder =
        cbindgen::Builder::new().with_config(config).with_src(directory.join("src/lib.rs"));
    let mut text = Vec::new();
    builder.generate()?.write(&mut text);
    Ok(String::from_utf8(text)?)
}

fn generate_messages() -> Result<String> {
    let mut compiler = protox::Compiler::new([get_workspace_root().join("proto")])?;
    let pool = compiler.include_source_info(true).open_file("onnx.proto")?.descriptor_pool();
    let comments: Comments = (compiler.file_descriptor_set().file.into_iter())
        .flat_map(|file| file.source_code_info.unwrap_or_default().location)
        .filter_map(|location| Some((location.path, location.leading_comments?)))
        .collect();
    let mut code = String::from("// Generated from proto/onnx.proto by `cargo xtask codegen`.\n\n");
    code += "use crate::wire::{Bytes, Framing, Packed, Text, message};\n";
    for message in pool.all_messages() {
        let name = get_rust_name(&message);
        code += "\nmessage! {\n";
        write_doc_comment(
            &mut code,
            "    ",
            comments.get(message.path()).map_or("", String::as_str),
        )?;
        writeln!(code, "    {name} {{")?;
        for field in message.fields() {
            let fallback = format!(" Field {}.", field.number());
            write_doc_comment(
                &mut code,
                "        ",
                comments.get(field.path()).unwrap_or(&fallback),
            )?;
            let (number, kind) = (field.number(), get_rust_type(&field)?);
            writeln!(
                code,
                "        {number} {}: {kind}{};",
                get_identifier(&field),
                format_clears_clause(&field)
            )?;
        }
        code += "    }\n}\n";
        // `TensorProto` implements `Framing` separately, to align its payload.
        if name != "TensorProto" {
            writeln!(code, "impl Framing for {name} {{}}")?;
        }
    }
    for descriptor in pool.all_enums() {
        code += "\n";
        write_doc_comment(&mut code, "", &comments[descriptor.path()])?;
        writeln!(code, "pub mod {} {{", get_module_name(&descriptor)?)?;
        for value in descriptor.values() {
            let (name, number) = (value.name(), value.number());
            writeln!(code, "    /// Value {number}.\n    pub const {name}: i32 = {number};")?;
        }
        code += "}\n";
    }
    Ok(code)
}

fn get_module_name(descriptor: &EnumDescriptor) -> Result<&'static str> {
    Ok(match descriptor.full_name() {
        "onnx.AttributeProto.AttributeType" => "attribute_type",
        "onnx.TensorProto.DataType" => "data_type",
        "onnx.TensorProto.DataLocation" => "data_location",
        "onnx.SequenceProto.DataType" => "sequence_data_type",
        other => bail!("enum {other} has no module name in `get_module_name`"),
    })
}

fn write_doc_comment(code: &mut String, indent: &str, comment: &str) -> Result<()> {
    Ok(comment.lines().try_for_each(|line| writeln!(code, "{indent}///{line}"))?)
}

fn get_rust_name(message: &MessageDescriptor) -> String {
    message.full_name().trim_start_matches("onnx.").replace('.', "")
}

fn get_identifier(field: &FieldDescriptor) -> &str {
    if field.name() == "type" { "r#type" } else { field.name() }
}

/// Formats the `clears` clause that lists the other members of the `oneof` of `field`.
fn format_clears_clause(field: &FieldDescriptor) -> String {
    let Some(group) = field.containing_oneof() else { return String::new() };
    let others: Vec<_> = group.fields().filter(|other| other != field).collect();
    format!(", clears {}", others.iter().map(get_identifier).collect::<Vec<_>>().join(" "))
}

fn get_rust_type(field: &FieldDescriptor) -> Result<String> {
    let item = match field.kind() {
        Kind::Int32 => "i32".into(),
        Kind::Int64 => "i64".into(),
        Kind::Uint64 => "u64".into(),
        Kind::Float => "f32".into(),
        Kind::Double => "f64".into(),
        Kind::String => "Text".into(),
        Kind::Bytes => "Bytes".into(),
        Kind::Message(message) if field.is_list() => get_rust_name(&message),
        Kind::Message(message) => format!("Box<{}>", get_rust_name(&message)),
        other => bail!("{}: {other:?} fields are not supported", field.full_name()),
    };
    let packed = field.options().get_field_by_name("packed").and_then(|packed| packed.as_bool());
    let container = match (packed == Some(true), field.is_list()) {
        (true, _) => "Packed",
        (false, true) => "Vec",
        (false, false) => "Option",
    };
    Ok(format!("{container}<{item}>"))
}
