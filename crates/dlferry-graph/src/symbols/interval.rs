//! Integer intervals, and the interval constraints that inference has recorded.

use foldhash::{HashMap, HashSet};

use super::polynomial::{Monomial, Polynomial, Term};

/// The assumed upper bound on the product of the nonzero dimensions of a tensor.
pub const MAX_DIM_PRODUCT: i64 = 1 << 40;

/// A closed interval.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Bounds {
    pub lower: i128,
    pub upper: i128,
}

impl Bounds {
    pub const INT64: Self = Self::new(i64::MIN, i64::MAX);
    pub const DIM: Self = Self::new(0, MAX_DIM_PRODUCT);

    pub const fn new(lower: i64, upper: i64) -> Self {
        Self { lower: lower as i128, upper: upper as i128 }
    }

    pub fn as_constant(self) -> Option<i64> {
        if self.lower == self.upper { i64::try_from(self.lower).ok() } else { None }
    }

    pub fn is_within(self, other: Self) -> bool {
        other.lower <= self.lower && self.upper <= other.upper
    }

    /// Returns the intersection. If it is empty, the code is unreachable, and `self` is returned.
    pub fn intersect(self, other: Self) -> Self {
        let intersection =
            Self { lower: self.lower.max(other.lower), upper: self.upper.min(other.upper) };
        if intersection.lower <= intersection.upper { intersection } else { self }
    }

    pub fn add(self, other: Self) -> Self {
        // Clamping prevents overflow of the sum. A bound outside the int64 range stays outside it.
        let clamp = |bound: i128| bound.clamp(i128::MIN / 4, i128::MAX / 4);
        Self {
            lower: clamp(self.lower) + clamp(other.lower),
            upper: clamp(self.upper) + clamp(other.upper),
        }
    }

    pub fn mul(self, other: Self) -> Self {
        let mut corners = [
            self.lower.saturating_mul(other.lower),
            self.lower.saturating_mul(other.upper),
            self.upper.saturating_mul(other.lower),
            self.upper.saturating_mul(other.upper),
        ];
        corners.sort_unstable();
        Self { lower: corners[0], upper: corners[3] }
    }
}

impl From<i64> for Bounds {
    fn from(value: i64) -> Self {
        Self::new(value, value)
    }
}

/// The bounds that are valid at the node being inferred.
#[derive(Default)]
pub(super) struct Constraints {
    pub atoms: Vec<Bounds>,
    /// The bounds of sums without a constant term, as computed in int64 arithmetic.
    pub sums: HashMap<Vec<Term>, Bounds>,
    /// The products that are at most [`MAX_DIM_PRODUCT`], because all their factors are dimensions
    /// of one tensor.
    pub products: HashSet<Monomial>,
    /// The undo log for the constraints that were added inside subgraphs.
    pub undo: Vec<Undo>,
    /// The subgraph nesting depth of the current node.
    pub depth: usize,
}

/// An undo log entry: one change to [`Constraints`], with the previous bounds.
pub(super) enum Undo {
    Atom(usize, Bounds),
    Sum(Vec<Term>, Bounds),
    Product(Monomial),
}

impl Constraints {
    pub fn log_undo(&mut self, undo: Undo) {
        if self.depth > 0 {
            self.undo.push(undo);
        }
    }

    /// Computes the bounds of the polynomial's mathematical value.
    pub fn compute_bounds(&self, polynomial: &Polynomial) -> Bounds {
        let mut sum = Bounds::from(0);
        for term in polynomial.terms() {
            let atoms = term.atoms.iter().map(|&atom| self.atoms[atom]);
            let mut product = atoms.reduce(Bounds::mul).unwrap_or(Bounds::from(1));
            if term.atoms.len() > 1 && self.products.contains(&term.atoms) {
                product = product.intersect(Bounds::DIM);
            }
            sum = sum.add(product.mul(term.coefficient.into()));
        }
        sum
    }

    /// Returns the recorded bounds of the polynomial's value in int64 arithmetic.
    pub fn get_recorded_bounds(&self, polynomial: &Polynomial) -> Bounds {
        let (constant, rest) = polynomial.split_constant();
        let Some(rest_bounds) = self.sums.get(rest) else { return Bounds::INT64 };
        let bounds = rest_bounds.add(constant.into());
        if bounds.is_within(Bounds::INT64) { bounds } else { Bounds::INT64 }
    }
}
