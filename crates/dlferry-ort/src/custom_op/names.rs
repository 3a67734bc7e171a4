//! Detects custom operators that have the name of a built-in operator.
//!
//! ONNX Runtime matches many operators by name alone, regardless of domain, so it would remove or
//! rewrite such a node, or abort on its inputs. A model with such a node is loaded without
//! optimization.

use std::collections::HashSet;

use dlferry_bridge::{Result, bail};
use dlferry_codec::{
    internal::iter_all_nodes,
    proto::{ModelProto, NodeProto, Text},
};

use crate::{OptimizationLevel, SessionOptions};

/// The standard and contrib operators of ONNX Runtime 1.32. `Scale` and `Crop` are omitted: ONNX
/// has dropped them, and no optimizer matches them.
const BUILTIN_NAMES: &str = include_str!("builtin_names.txt");

/// The names that are matched even without optimization: by graph construction, the propagation of
/// shape values, cast insertion and memory planning.
const RESERVED_NAMES: &str = "Add Cast Concat Constant Div EPContext Gather Identity If Loop \
    MemcpyFromHost MemcpyToHost Mul Scan Shape Size Slice Squeeze Sub Unsqueeze YieldOp";

const BUILTIN_DOMAINS: [&str; 6] =
    ["", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc"];

/// Disables optimization in `options` if `model` calls a custom operator with a built-in name, and
/// returns a warning if `options` changed. Fails if the node would still be misinterpreted.
pub(crate) fn resolve_name_conflicts(
    model: &ModelProto,
    options: &mut SessionOptions,
    is_cpu_only: bool,
) -> Result<Option<String>> {
    let mut warning = None;
    for (domain, name) in find_custom_operators(model, options) {
        let is_in = |names: &str| names.split_ascii_whitespace().any(|other| other == name);
        if !is_in(BUILTIN_NAMES) {
            continue;
        }
        let conflict = format!(
            "custom operator {domain}.{name} has the name of a built-in operator, which ONNX Runtime \
             matches in any domain"
        );
        // Other providers select their nodes by name too.
        if is_in(RESERVED_NAMES) || !is_cpu_only {
            bail!(Name, "{conflict}: rename the operator");
        }
        if options.optimization != OptimizationLevel::None {
            options.optimization = OptimizationLevel::None;
            warning =
                Some(format!("{conflict}, so the model is not optimized: rename the operator"));
        }
    }
    Ok(warning)
}

/// Returns the domain and name of each custom operator that `model` calls. A library's operators
/// cannot be enumerated, so with a library, every non-function operator outside the built-in
/// domains counts.
fn find_custom_operators(model: &ModelProto, options: &SessionOptions) -> Vec<(String, String)> {
    if options.ops.is_empty() && options.libraries.is_empty() {
        return Vec::new();
    }
    let to_string = |text: &Option<Text>| text.as_ref().map(Text::to_string).unwrap_or_default();
    let functions: HashSet<_> = model.functions.iter().map(|f| (&f.domain, &f.name)).collect();
    let mut seen = HashSet::new();
    let is_first_call =
        |node: &&NodeProto| seen.insert((node.domain.clone(), node.op_type.clone()));
    let mut operators = Vec::new();
    for node in iter_all_nodes(model).filter(is_first_call) {
        let (domain, name) = (to_string(&node.domain), to_string(&node.op_type));
        let is_declared = options.ops.iter().any(|op| op.domain == domain && op.name == name);
        let is_from_library = !options.libraries.is_empty()
            && !BUILTIN_DOMAINS.contains(&&*domain)
            && !functions.contains(&(&node.domain, &node.op_type));
        if is_declared || is_from_library {
            operators.push((domain, name));
        }
    }
    operators
}
