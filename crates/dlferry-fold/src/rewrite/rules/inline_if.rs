//! Replaces an If whose condition is known by the taken branch.
//!
//! The If is retained if a quantization annotation names one of the branch's values, or if a graph
//! output would then need an Identity for a type that may not support one.

use dlferry_graph::{
    facts::Fact,
    graph::{Edit, ScopeId},
};
use foldhash::HashSet;

use super::RewriteContext;

pub fn rewrite_node(context: &RewriteContext<'_>) -> Option<Vec<Edit>> {
    let branch = context.analysis.get_known_branch(context.graph, context.id)?.taken;
    if !can_inline(context, branch) {
        return None;
    }
    let mut edits = vec![Edit::Inline(branch)];
    for (output, &result) in context.node().outputs.iter().zip(&context.graph[branch].outputs) {
        edits.extend(output.map(|old| Edit::Replace { old, new: result.into() }));
    }
    edits.push(Edit::Remove);
    Some(edits)
}

fn can_inline(context: &RewriteContext<'_>, branch: ScopeId) -> bool {
    let graph = context.graph;
    let scope = &graph[branch];
    if !scope.inputs.is_empty()
        || !scope.annotated.is_empty()
        || scope.outputs.len() != context.node().outputs.len()
    {
        return false;
    }
    let mut seen = HashSet::default();
    let results = graph.iter_outputs(branch).zip(&scope.proto.output);
    context.node().outputs.iter().zip(results).all(|(output, (result, declared))| {
        let is_computed_in_branch =
            graph.get_host_scope(graph[result].scope) == branch && seen.insert(result);
        let declared =
            declared.r#type.as_ref().map(|t| Fact::from_declared_type(t, None, context.symbols));
        let has_identity = context.get_fact(result).has_basic_dtype()
            || declared.is_some_and(|declared| declared.has_basic_dtype());
        output.is_none_or(|output| {
            !graph[output].is_pinned
                && (is_computed_in_branch || has_identity || !graph[output].is_output)
        })
    })
}
