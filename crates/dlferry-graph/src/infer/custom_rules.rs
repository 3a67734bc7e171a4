//! Applies the shape rules that the user registers with [`InferOptions::rule`].
//!
//! Custom rules accept and return [`ValueType`]s, so facts are converted in both directions.

use dlferry_bridge::{Error, Result, ValueType, bail};
use dlferry_codec::proto::NodeProto;

use super::{InferOptions, names::DimNames, options::Rule};
use crate::{
    facts::Fact,
    protos::{NodeExt, decode_text, escape_control_chars, is_default_domain},
};

/// Returns the most recently registered rule for the node's operator.
pub fn find_rule<'o>(node: &NodeProto, options: &'o InferOptions) -> Option<&'o Rule> {
    let has_domain = |domain: &str| {
        if is_default_domain(&Some(domain)) {
            is_default_domain(&node.domain)
        } else {
            domain == decode_text(&node.domain)
        }
    };
    let mut rules = options.rules.iter();
    rules
        .rfind(|(domain, op_type, _)| op_type == node.op() && has_domain(domain))
        .map(|(.., rule)| &**rule)
}

pub fn apply_rule(
    rule: &Rule,
    node: &NodeProto,
    inputs: &[Option<&Fact>],
    output_count: usize,
    names: &DimNames<'_>,
) -> Result<Vec<Fact>> {
    let to_value_type =
        |input: &Option<&Fact>| input.map_or(ValueType::Unknown, |fact| names.to_value_type(fact));
    let outputs = rule(node, &inputs.iter().map(to_value_type).collect::<Vec<_>>())?;
    if outputs.is_empty() && output_count > 0 {
        bail!(Shape, "expected a type for each of the node's {output_count} outputs, got none");
    }
    outputs.iter().map(|output| names.to_fact(output)).collect()
}

/// Prefixes an error from a custom rule with the operator and the node name.
pub fn with_rule_context(node: &NodeProto, error: Error) -> Error {
    let operator = escape_control_chars(&node.format_qualified_op());
    match node.name.as_ref().filter(|name| !name.is_empty()) {
        Some(name) => error.context(format_args!("the rule of {operator}, at node {name:?}")),
        None => error.context(format_args!("the rule of {operator}")),
    }
}
