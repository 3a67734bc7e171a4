//! Compares the contents of two models, without running them.

use dlferry_bridge::{CopyPolicy, Error, Result, ValueType, error};
use dlferry_codec::{
    Model, StoredTensor,
    internal::get_stored_type,
    proto::{GraphProto, ValueInfoProto},
};
use dlferry_graph::protos::check_initializers;
use foldhash::HashMap;

use super::{
    Change, CompareOptions, Comparison, FIRST, Part, SECOND, add_model_context,
    nodes::{decode_optional_name, describe_functions, describe_nodes, describe_opsets},
};
use crate::{Stage, Tolerance, report::count_operators};

pub fn compare_structure(models: [&Model; 2], options: &CompareOptions) -> Result<Comparison> {
    let mut comparison = Comparison {
        operators: Default::default(),
        counts: Vec::new(),
        weight_bytes: [0; 2],
        has_close_weights: false,
        changes: Vec::new(),
        results: None,
        tensors: None,
    };
    for (side, model) in models.into_iter().enumerate() {
        if model.proto().graph.is_none() {
            return Err(add_model_context(
                models,
                side,
                error!(Malformed, "the model has no graph: the required field `graph` is missing"),
            ));
        }
        check_initializers(model.proto())
            .map_err(|error| add_model_context(models, side, error))?;
        for (operator, count) in count_operators(model.proto()) {
            comparison.operators.entry(operator).or_default()[side] += count;
        }
    }
    let described = [
        (Part::Input, models.map(|model| describe_interface(model, |graph| &graph.input))),
        (Part::Output, models.map(|model| describe_interface(model, |graph| &graph.output))),
        (Part::Opset, models.map(|model| describe_opsets(&model.proto().opset_import))),
        (Part::Function, models.map(describe_functions)),
        (Part::Node, models.map(describe_nodes)),
    ];
    for (part, lists) in described {
        if !matches!(part, Part::Opset | Part::Function) {
            comparison.counts.push((part, lists.each_ref().map(Vec::len)));
        }
        let changed =
            pair_by_name(lists).into_iter().filter(|(_, [first, second])| first != second);
        comparison.changes.extend(changed.map(|(name, sides)| Change {
            part,
            name,
            sides,
            difference: None,
        }));
    }
    compare_weights(models, options, &mut comparison)?;
    Ok(comparison)
}

/// Pairs the entries of two lists by name, in the order of the first list. Repeated names are
/// paired in order of occurrence.
pub(super) fn pair_by_name<T>(
    [first, second]: [Vec<(String, T)>; 2],
) -> Vec<(String, [Option<T>; 2])> {
    let mut indices = HashMap::<String, Vec<usize>>::default();
    for (index, (name, _)) in first.iter().enumerate().rev() {
        indices.entry(name.clone()).or_default().push(index);
    }
    let mut pairs: Vec<_> =
        first.into_iter().map(|(name, entry)| (name, [Some(entry), None])).collect();
    for (name, other) in second {
        match indices.get_mut(&name).and_then(Vec::pop) {
            Some(index) => {
                let (_, sides) = &mut pairs[index];
                sides[SECOND] = Some(other);
            }
            None => pairs.push((name, [None, Some(other)])),
        }
    }
    pairs
}

/// Returns the name of each graph input or output in `list`, with a description of its type and
/// index.
fn describe_interface(
    model: &Model,
    list: fn(&GraphProto) -> &Vec<ValueInfoProto>,
) -> Vec<(String, String)> {
    let infos = model.proto().graph.as_deref().into_iter().flat_map(list).enumerate();
    infos
        .map(|(index, info)| {
            (decode_optional_name(&info.name), format!("{} at {index}", info.value_type()))
        })
        .collect()
}

/// Returns whether two weights of `types` are compared element by element.
pub(super) fn can_compare_types(types: &[Option<ValueType>; 2], tolerance: Tolerance) -> bool {
    match types {
        [Some(ValueType::Tensor(a, a_dims)), Some(ValueType::Tensor(b, b_dims))] => {
            a_dims == b_dims && tolerance.can_compare_dtypes(*a, *b)
        }
        [first, second] => first == second,
    }
}

/// Compares the weights one pair at a time, so that memory use is independent of the model's size.
fn compare_weights(
    models: [&Model; 2],
    options: &CompareOptions,
    comparison: &mut Comparison,
) -> Result<()> {
    let lists = models.map(|model| {
        model
            .tensors()
            .into_iter()
            .map(|tensor| (tensor.name().to_owned(), tensor))
            .collect::<Vec<_>>()
    });
    comparison.counts.push((Part::Weight, lists.each_ref().map(Vec::len)));
    comparison.weight_bytes = lists.each_ref().map(|list| {
        list.iter()
            .filter_map(|(_, tensor)| tensor.nbytes().ok())
            .fold(0u64, |sum, n| sum.saturating_add(n as u64))
    });
    let pairs = pair_by_name(lists);
    let tolerance = options.get_tolerance()?;
    for (index, (name, pair)) in pairs.iter().enumerate() {
        options.report_progress(Stage::Analysing, index, pairs.len())?;
        let add_context = |side, error: Error| add_model_context(models, side, error);
        let describe = |side: usize| {
            let described = pair[side].as_ref().map(get_stored_type).transpose();
            described
                .map_err(|error| add_context(side, error.context(format_args!("tensor {name:?}"))))
        };
        let types = [describe(FIRST)?, describe(SECOND)?];
        let mut difference = None;
        if let [Some(first), Some(second)] = pair
            && can_compare_types(&types, tolerance)
        {
            let read = |side, tensor: &StoredTensor<'_>| {
                tensor.to_value(CopyPolicy::IfNeeded).map_err(|error| add_context(side, error))
            };
            let weight_difference =
                tolerance.compare(&read(SECOND, second)?, &read(FIRST, first)?)?;
            if weight_difference.mismatch().is_none() && types[FIRST] == types[SECOND] {
                comparison.has_close_weights |= weight_difference.largest() > 0.0;
                continue;
            }
            difference = Some(weight_difference);
        }
        let sides = types.map(|value_type| value_type.map(|value_type| value_type.to_string()));
        comparison.changes.push(Change {
            part: Part::Weight,
            name: name.clone(),
            sides,
            difference,
        });
    }
    Ok(())
}
