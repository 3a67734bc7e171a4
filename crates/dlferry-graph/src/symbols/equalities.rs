//! Records the dimensions that must be equal for a model to run, and evaluates symbols, so that
//! valid input shapes can be generated.

use super::{AtomKind, Function, Sym, Symbols};

/// The maximum number of atoms that one evaluation visits.
const MAX_EVALUATED_ATOMS: usize = 256;

/// Two dimensions that a node requires to be equal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Equality {
    pub sides: [Sym; 2],
    /// If true, either dimension may also be 1.
    pub is_broadcast: bool,
}

impl Symbols {
    /// Starts recording equalities. A subgraph scope records none, because it may not run.
    pub fn record_equalities(&self) {
        self.table.borrow_mut().equalities = Some(Vec::new());
    }

    pub fn take_equalities(&self) -> Vec<Equality> {
        self.table.borrow_mut().equalities.take().unwrap_or_default()
    }

    /// Records that a node requires `a == b`. Inference itself draws no conclusion from that.
    pub fn require_equal(&self, a: Sym, b: Sym) {
        self.add_equality(Equality { sides: [a, b], is_broadcast: false });
    }

    pub(super) fn add_equality(&self, equality: Equality) {
        if equality.sides[0] != equality.sides[1]
            && !self.is_in_subgraph()
            && let Some(equalities) = &mut self.table.borrow_mut().equalities
        {
            equalities.push(equality);
        }
    }

    /// Evaluates `symbol` with the named dimensions that `get_value` returns. Returns `None` if it
    /// depends on anything else, overflows, or is too long.
    pub fn evaluate(
        &self,
        symbol: Sym,
        get_value: &mut dyn FnMut(&str) -> Option<i64>,
    ) -> Option<i64> {
        let mut budget = MAX_EVALUATED_ATOMS;
        self.evaluate_within_budget(symbol, get_value, &mut budget)
    }

    fn evaluate_within_budget(
        &self,
        symbol: Sym,
        get_value: &mut dyn FnMut(&str) -> Option<i64>,
        budget: &mut usize,
    ) -> Option<i64> {
        let mut sum = 0i64;
        for term in self.get_polynomial(symbol).terms() {
            let mut product = term.coefficient;
            for &atom in &term.atoms {
                *budget = budget.checked_sub(1)?;
                let kind = self.table.borrow().atoms[atom].kind.clone();
                product = product.checked_mul(match kind {
                    AtomKind::Unknown => return None,
                    AtomKind::Named(name) => get_value(&name)?,
                    AtomKind::Applied(function, arguments) => {
                        let evaluate = |&a| self.evaluate_within_budget(a, get_value, budget);
                        let values: Option<Vec<i64>> = arguments.iter().map(evaluate).collect();
                        evaluate_function(function, &values?)?
                    }
                })?;
            }
            sum = sum.checked_add(product)?;
        }
        Some(sum)
    }
}

fn evaluate_function(function: Function, arguments: &[i64]) -> Option<i64> {
    match (function, arguments) {
        (Function::FloorDiv, &[a, b]) if b > 0 => Some(a.div_euclid(b)),
        (Function::Mod, &[a, b]) if b > 0 => Some(a.rem_euclid(b)),
        (Function::Min, _) => arguments.iter().copied().min(),
        (Function::Broadcast, _) if arguments.contains(&0) => Some(0),
        (Function::Max | Function::Broadcast, _) => arguments.iter().copied().max(),
        _ => None,
    }
}
