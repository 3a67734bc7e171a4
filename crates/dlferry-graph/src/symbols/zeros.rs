//! Determines which dimensions can be 0 at the same time.
//!
//! Reshape interprets a 0 in its target shape as "copy the input dimension". To simplify a target
//! that is computed from dimensions, a fold must account for any of them being 0 at run time.

use super::{Function, Sym, Symbols};

const UNLESS_ZERO: Function = Function::Opaque("unless zero");
const REMAINING: &str = "remaining";
/// The maximum function nesting depth that [`Symbols::is_zero_when`] inspects.
const MAX_DEPTH: usize = 4;

impl Symbols {
    /// Returns a symbol that is `dim` if `dim` is nonzero, and `replacement` otherwise.
    pub fn replace_zero(&self, dim: Sym, replacement: Sym) -> Sym {
        self.apply_function(UNLESS_ZERO, &[dim, replacement], super::Bounds::DIM)
    }

    /// Returns the first argument of a symbol from [`replace_zero`](Self::replace_zero).
    pub(super) fn get_replace_zero_operand(&self, symbol: Sym) -> Option<Sym> {
        let (function, arguments) = self.get_application(symbol)?;
        (function == UNLESS_ZERO).then(|| arguments[0])
    }

    /// Returns the dimension that -1 represents in a Reshape of `shape` whose other target
    /// dimensions are `others`. If one of `others` is 0, ONNX Runtime excludes all zeros from the
    /// division, so the result is nonzero.
    pub fn infer_remaining_dim(&self, shape: &[Sym], others: &[Sym]) -> Sym {
        let prefix = [self.product(others), Sym::Known(others.len() as i64)];
        self.make_opaque_dim(REMAINING, &[&prefix, others, shape].concat())
    }

    /// Returns whether `symbol` is 0 in every run in which `factor` is 0.
    pub fn is_zero_when(&self, symbol: Sym, factor: Sym) -> bool {
        self.is_zero_when_within_depth(symbol, factor, MAX_DEPTH)
    }

    fn is_zero_when_within_depth(&self, symbol: Sym, factor: Sym, depth: usize) -> bool {
        if factor.known().is_some() {
            return factor != Sym::Known(0) || symbol == factor;
        }
        if self.divide_exactly(symbol, factor).is_some() {
            return true;
        }
        let is_zero = |&argument: &Sym| self.is_zero_when_within_depth(argument, factor, depth - 1);
        let is_atom_zero = |&atom: &usize| match self.get_atom_application(atom) {
            Some((Function::FloorDiv, arguments)) => is_zero(&arguments[0]),
            Some((Function::Broadcast, operands)) => operands.iter().any(is_zero),
            _ => false,
        };
        let polynomial = self.get_polynomial(symbol);
        depth > 0 && polynomial.terms().iter().all(|term| term.atoms.iter().any(is_atom_zero))
    }

    /// Returns whether `a` and `b` can both be 0 in the same run.
    pub fn may_both_be_zero(&self, a: Sym, b: Sym) -> bool {
        let excludes = |dim: Sym, other: Sym| match self.get_application(dim) {
            Some((Function::Opaque(REMAINING), arguments)) => {
                self.is_zero_when(arguments[0], other)
            }
            _ => self.is_at_least(dim, 1),
        };
        !excludes(a, b) && !excludes(b, a)
    }
}
