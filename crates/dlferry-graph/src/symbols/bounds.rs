//! Interval analysis: the lower and upper bound of each symbol, and the comparisons that they
//! prove.
//!
//! A polynomial whose bounds fit in an int64 is *exact*: int64 arithmetic computes its mathematical
//! value. Any other polynomial may have overflowed, and can be any int64.
//!
//! Inference also records constraints: an expression that is a tensor dimension is non-negative.
//! That is true only where the tensor exists, so the constraint is discarded at the end of a
//! subgraph.

use super::{
    Arguments, Atom, AtomKind, Function, InferenceMode, MAX_DIM_PRODUCT, Sym, Symbols,
    interval::{Bounds, Undo},
    polynomial::{MAX_DEGREE, Monomial, Polynomial, Term},
};

/// The maximum number of nested functions that a comparison replaces with their arguments.
const MAX_SUBSTITUTIONS: usize = 3;

impl Symbols {
    /// Returns the bounds of `polynomial`, or `None` if it is not exact.
    pub(super) fn get_exact_bounds(&self, polynomial: &Polynomial) -> Option<Bounds> {
        let constraints = &self.table.borrow().constraints;
        let bounds = constraints.compute_bounds(polynomial);
        let is_exact = self.mode == InferenceMode::AssumeValid || bounds.is_within(Bounds::INT64);
        is_exact.then(|| constraints.get_recorded_bounds(polynomial).intersect(bounds))
    }

    /// Returns whether computing `symbol` in int64 arithmetic cannot overflow.
    pub fn is_exact(&self, symbol: Sym) -> bool {
        self.get_exact_bounds(&self.get_polynomial(symbol)).is_some()
    }

    pub(super) fn get_bounds(&self, symbol: Sym) -> Bounds {
        if let Sym::Known(value) = symbol {
            return value.into();
        }
        let polynomial = self.get_polynomial(symbol);
        let get_recorded = || self.table.borrow().constraints.get_recorded_bounds(&polynomial);
        self.get_exact_bounds(&polynomial).unwrap_or_else(get_recorded)
    }

    /// Returns whether `symbol >= bound` is provable.
    pub fn is_at_least(&self, symbol: Sym, bound: i64) -> bool {
        self.is_le(Sym::Known(bound), symbol)
    }

    /// Returns whether `symbol < 0` is provable.
    pub fn is_negative(&self, symbol: Sym) -> bool {
        self.is_lt(symbol, Sym::Known(0))
    }

    /// Returns whether `a <= b` is provable. `false` does not imply `a > b`.
    pub fn is_le(&self, a: Sym, b: Sym) -> bool {
        self.is_le_with_gap(a, 0, b)
    }

    /// Returns whether `a < b` is provable. `false` does not imply `a >= b`.
    pub fn is_lt(&self, a: Sym, b: Sym) -> bool {
        self.is_le_with_gap(a, 1, b)
    }

    /// Returns whether `lower <= symbol <= upper` is provable.
    pub fn is_between(&self, symbol: Sym, lower: i64, upper: i64) -> bool {
        self.get_bounds(symbol).is_within(Bounds::new(lower, upper))
    }

    /// Returns whether `a + gap <= b` is provable.
    pub(super) fn is_le_with_gap(&self, a: Sym, gap: i64, b: Sym) -> bool {
        if a == b {
            return gap <= 0;
        }
        if self.get_bounds(a).upper + i128::from(gap) <= self.get_bounds(b).lower {
            return true;
        }
        let are_numbers = a.known().is_some() && b.known().is_some();
        if are_numbers || !self.is_exact(a) || !self.is_exact(b) {
            return false;
        }
        let difference = self.get_polynomial(b).add_scaled(&self.get_polynomial(a), -1);
        difference.is_some_and(|d| self.is_polynomial_at_least(&d, gap.into(), MAX_SUBSTITUTIONS))
    }

    /// Returns whether the polynomial's mathematical value is at least `bound`. If intervals do not
    /// prove it, a function is replaced with an argument that bounds it: `n - min(n, 8)` is at
    /// least `n - n`.
    fn is_polynomial_at_least(
        &self,
        polynomial: &Polynomial,
        bound: i128,
        substitutions: usize,
    ) -> bool {
        let unchecked_bounds = || self.table.borrow().constraints.compute_bounds(polynomial);
        if self.get_exact_bounds(polynomial).unwrap_or_else(unchecked_bounds).lower >= bound {
            return true;
        }
        if substitutions == 0 {
            return false;
        }
        let Some((term, function, arguments)) = self.find_substitutable_term(polynomial) else {
            return false;
        };
        let Some(rest) = polynomial
            .add_scaled(&Polynomial::from_atom(term.atoms[0]), term.coefficient.wrapping_neg())
        else {
            return false;
        };
        // Tests whether `scale * rest + coefficient * argument >= bound`.
        let is_proven_with = |scale: i64, argument: Sym, bound: i128| {
            let scaled = Polynomial::from_constant(0).add_scaled(&rest, scale);
            let replaced = scaled
                .and_then(|rest| rest.add_scaled(&self.get_polynomial(argument), term.coefficient));
            self.is_exact(argument)
                && replaced
                    .is_some_and(|p| self.is_polynomial_at_least(&p, bound, substitutions - 1))
        };
        match (function, &arguments[..]) {
            (Function::FloorDiv, &[dividend, Sym::Known(divisor @ 1..)]) => {
                // `dividend - quotient * divisor` is less than `divisor`.
                let slack = i128::from(term.coefficient.max(0)) * i128::from(divisor - 1);
                let scaled = (bound - 1).saturating_mul(divisor.into()).saturating_add(1);
                is_proven_with(divisor, dividend, scaled.saturating_add(slack))
            }
            (Function::FloorDiv, _) => false,
            // If a minimum is added or a maximum subtracted, every argument must satisfy the bound.
            // Otherwise one argument is sufficient.
            _ if (function == Function::Min) == (term.coefficient > 0) => {
                arguments.iter().all(|&argument| is_proven_with(1, argument, bound))
            }
            _ => arguments.iter().any(|&argument| is_proven_with(1, argument, bound)),
        }
    }

    /// Finds the first term that is a multiple of a single minimum, maximum or quotient. Newer
    /// atoms come first, because their arguments may contain older ones.
    fn find_substitutable_term<'p>(
        &self,
        polynomial: &'p Polynomial,
    ) -> Option<(&'p Term, Function, Arguments)> {
        for term in polynomial.terms() {
            if let [atom] = term.atoms[..]
                && let Some((function, arguments)) = self.get_atom_application(atom)
                && matches!(function, Function::Min | Function::Max | Function::FloorDiv)
            {
                return Some((term, function, arguments));
            }
        }
        None
    }

    /// Records that `lower <= symbol <= MAX_DIM_PRODUCT` in every run that reaches the current
    /// node.
    pub fn assume_dim_at_least(&self, symbol: Sym, lower: i64) {
        self.narrow_bounds(symbol, Bounds::new(lower, MAX_DIM_PRODUCT));
    }

    /// Records that `symbol` is within `bounds` in every run that reaches the current node.
    pub(super) fn narrow_bounds(&self, symbol: Sym, bounds: Bounds) {
        if self.get_bounds(symbol).is_within(bounds) || symbol.known().is_some() {
            return;
        }
        let polynomial = self.get_polynomial(symbol);
        let (constant, rest) = polynomial.split_constant();
        // Bounds are stored without the constant term, so that `n + 1` and `n + 2` share them.
        let minus_constant = Bounds::from(constant).mul((-1).into());
        let bounds = self.get_bounds(symbol).intersect(bounds).add(minus_constant);
        if !bounds.is_within(Bounds::INT64) {
            return;
        }
        // A lower bound on a quotient implies a lower bound on its dividend.
        if let [Term { atoms, coefficient: 1 }] = rest
            && let [atom] = atoms[..]
            && let Some((Function::FloorDiv, arguments)) = self.get_atom_application(atom)
            && let [dividend, Sym::Known(divisor @ 1..)] = arguments[..]
            && self
                .get_polynomial(dividend)
                .atoms()
                .all(|atom| self.get_atom_application(atom).is_none())
        {
            let lower = bounds.lower.saturating_mul(divisor.into());
            self.narrow_bounds(dividend, Bounds { lower, upper: self.get_bounds(dividend).upper });
        }
        let constraints = &mut self.table.borrow_mut().constraints;
        match rest {
            [Term { atoms, coefficient: coefficient @ (1 | -1) }] if atoms.len() == 1 => {
                let before = constraints.atoms[atoms[0]];
                constraints.atoms[atoms[0]] = before.intersect(bounds.mul((*coefficient).into()));
                constraints.log_undo(Undo::Atom(atoms[0], before));
            }
            _ => {
                let before = constraints.sums.get(rest).copied().unwrap_or(Bounds::INT64);
                constraints.sums.insert(rest.to_vec(), before.intersect(bounds));
                constraints.log_undo(Undo::Sum(rest.to_vec(), before));
            }
        }
    }

    /// Records that a tensor with the shape `dims` exists in every run that reaches the current
    /// node.
    pub fn assume_shape(&self, dims: &[Sym]) {
        let mut factors = Monomial::new();
        for &dim in dims.iter().filter(|dim| dim.known().is_none()) {
            let polynomial = self.get_polynomial(dim);
            let is_sum_of_dims = {
                let atoms = &self.table.borrow().constraints.atoms;
                polynomial.terms().iter().all(|term| term.coefficient > 0)
                    && polynomial.atoms().all(|atom| atoms[atom].is_within(Bounds::DIM))
            };
            if !is_sum_of_dims || polynomial.as_single_atom().is_none() {
                // `MAX_DIM_PRODUCT` is assumed only for input dimensions. A computed dimension can
                // be larger, because ONNX Runtime allows any dimension in an empty tensor.
                self.narrow_bounds(dim, Bounds::new(0, i64::MAX));
            }
            // For the same reason, a dimension with a very large coefficient does not bound its
            // factors.
            if is_sum_of_dims
                && polynomial.terms().iter().all(|term| term.coefficient <= MAX_DIM_PRODUCT >> 20)
            {
                let leading_term = polynomial.terms().last();
                factors.extend(leading_term.into_iter().flat_map(|term| term.atoms.clone()));
            }
        }
        factors.sort_unstable();
        let constraints = &mut self.table.borrow_mut().constraints;
        if !(2..=MAX_DEGREE).contains(&factors.len()) || constraints.products.contains(&factors) {
            return;
        }
        // The product of any two or more of the factors is bounded. `subset` is a bit mask of them.
        for subset in (1..1u32 << factors.len()).filter(|subset| subset.count_ones() > 1) {
            let chosen = (0..factors.len()).filter(|index| subset & (1 << index) != 0);
            let product: Monomial = chosen.map(|index| factors[index]).collect();
            if constraints.products.insert(product.clone()) {
                constraints.log_undo(Undo::Product(product));
            }
        }
    }

    /// Returns whether a second pass could produce shorter expressions, because this pass has
    /// narrowed the bounds of a named dimension.
    pub fn can_simplify(&self) -> bool {
        let table = self.table.borrow();
        let is_min_or_max =
            |(function, _): &(Function, _)| matches!(function, Function::Min | Function::Max);
        let is_narrowed_name = |(atom, &bounds): (&Atom, &Bounds)| {
            matches!(atom.kind, AtomKind::Named(_)) && bounds != Bounds::DIM
        };
        table.applied.keys().any(is_min_or_max)
            && table.atoms.iter().zip(&table.constraints.atoms).any(is_narrowed_name)
    }

    /// Returns whether inference is inside [`with_subgraph_scope`](Self::with_subgraph_scope).
    pub(crate) fn is_in_subgraph(&self) -> bool {
        self.table.borrow().constraints.depth > 0
    }

    /// Calls `infer_subgraph` for code that may not run, then discards the constraints that it
    /// added.
    pub fn with_subgraph_scope<T>(&self, infer_subgraph: impl FnOnce() -> T) -> T {
        let undo_len = {
            let constraints = &mut self.table.borrow_mut().constraints;
            constraints.depth += 1;
            constraints.undo.len()
        };
        let result = infer_subgraph();
        let constraints = &mut self.table.borrow_mut().constraints;
        constraints.depth -= 1;
        for undo in constraints.undo.drain(undo_len..).rev() {
            match undo {
                Undo::Atom(atom, before) => constraints.atoms[atom] = before,
                Undo::Sum(terms, before) => _ = constraints.sums.insert(terms, before),
                Undo::Product(product) => _ = constraints.products.remove(&product),
            }
        }
        result
    }
}
