//! Determines the output shape of a Reshape whose input dimensions have been resized.
//!
//! A Reshape keeps the row-major order of the elements. A resized dimension occupies a range of
//! that order, and belongs to the output axis that contains this range. A dimension of 1 has an
//! empty range, so its axis is a heuristic choice, which the per-sample check verifies.

use dlferry_graph::symbols::{Sym, Symbols};
use foldhash::HashMap;

/// A resized dimension that is a factor of an axis.
#[derive(Clone, Copy, PartialEq)]
pub struct Factor {
    /// The product of the factors that precede this one on its axis, at their old values.
    pub outer: Sym,
    pub old: Sym,
    pub new: Sym,
}

/// The factors of each dimension that a Reshape has produced, so that a later Reshape can split it.
/// They are `None` if two Reshapes have merged the same factors in different orders.
#[derive(Default)]
pub struct Layouts(HashMap<Sym, Option<Vec<Factor>>>);

impl Layouts {
    /// Returns the resized factors of a dimension that was `old` and is now `new`.
    pub fn get_factors(&self, old: Sym, new: Sym) -> Vec<Factor> {
        match self.0.get(&new) {
            _ if old == new => Vec::new(),
            Some(Some(factors)) => factors.clone(),
            _ => vec![Factor { outer: Sym::Known(1), old, new }],
        }
    }

    /// Returns the new output shape of a Reshape from `old_input` to `old_output`, whose input is
    /// now `new_input`. Returns `None` if the Reshape splits a resized dimension.
    pub fn resize_output(
        &mut self,
        symbols: &Symbols,
        [old_input, new_input]: [&[Sym]; 2],
        old_output: &[Sym],
    ) -> Option<Vec<Sym>> {
        let mut new_output = old_output.to_vec();
        let mut output_factors = vec![Vec::new(); old_output.len()];
        for (axis, (&old, &new)) in old_input.iter().zip(new_input).enumerate() {
            let preceding = &old_input[..axis];
            let unit_count =
                preceding.iter().rev().take_while(|&&dim| dim == Sym::Known(1)).count();
            for factor in self.get_factors(old, new) {
                let start = symbols.mul(symbols.product(preceding), factor.outer);
                let (target, outer) =
                    find_output_axis(symbols, old_output, start, factor.old, unit_count)?;
                let others = symbols.divide_exactly(new_output[target], factor.old)?;
                new_output[target] = symbols.mul(others, factor.new);
                output_factors[target].push(Factor { outer, ..factor });
            }
        }
        let layouts = new_output.iter().copied().zip(output_factors);
        for (dim, factors) in layouts.filter(|(_, factors)| !factors.is_empty()) {
            // The sample check verifies the position of a single factor, but no order of two.
            let is_ambiguous = self.0.get(&dim).is_some_and(|earlier| {
                earlier.as_ref().is_none_or(|earlier| factors.len() > 1 && *earlier != factors)
            });
            self.0.insert(dim, (!is_ambiguous).then_some(factors));
        }
        Some(new_output)
    }
}

/// Returns the axis of `shape` that contains a factor of `length` whose preceding dimensions
/// multiply to `start`, and the part of `start` that is on that axis. `unit_count` dimensions of 1
/// directly precede the factor in the input.
fn find_output_axis(
    symbols: &Symbols,
    shape: &[Sym],
    start: Sym,
    length: Sym,
    unit_count: usize,
) -> Option<(usize, Sym)> {
    let get_outer = |axis: usize| {
        let outer = symbols.divide_exactly(start, symbols.product(&shape[..axis]))?;
        symbols.divide_exactly(shape[axis], symbols.mul(outer, length)).map(|_| (axis, outer))
    };
    let candidates: Vec<_> = (0..shape.len()).filter_map(get_outer).collect();
    let unit_axes = candidates.iter().filter(|&&(axis, _)| shape[axis] == Sym::Known(1));
    // Without an axis of its own, a batch merges with the next axis, as in `[batch * heads, ...]`.
    // The last axis is usually the features, so `[length * batch, features]` is preferred to it.
    let inner_axis = candidates.iter().rfind(|(axis, _)| axis + 1 < shape.len());
    unit_axes.take(unit_count + 1).last().or(inner_axis).or(candidates.first()).copied()
}
