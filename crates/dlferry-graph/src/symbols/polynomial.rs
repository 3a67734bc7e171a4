//! Polynomials with integer coefficients, in a normal form, so that equal ones compare equal.
//!
//! The variables are atoms, identified by index. An operation returns `None` if a coefficient
//! overflows or the result exceeds the size limits.

use std::cmp::Ordering;

use smallvec::{SmallVec, smallvec};

/// The maximum term count of a polynomial, which bounds the time of each operation.
const MAX_TERMS: usize = 12;
pub const MAX_DEGREE: usize = 6;

/// The sorted atoms of a product.
pub type Monomial = SmallVec<[usize; 2]>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Term {
    pub atoms: Monomial,
    pub coefficient: i64,
}

/// Terms with distinct monomials and nonzero coefficients, in ascending order of degree.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Polynomial(SmallVec<[Term; 2]>);

/// Compares terms in a monomial order, which multiplication by a monomial preserves. Long division
/// requires that property.
fn compare_terms(a: &Term, b: &Term) -> Ordering {
    a.atoms.len().cmp(&b.atoms.len()).then_with(|| b.atoms.cmp(&a.atoms))
}

impl Polynomial {
    pub fn from_constant(value: i64) -> Self {
        match value {
            0 => Self(SmallVec::new()),
            coefficient => Self(smallvec![Term { atoms: Monomial::new(), coefficient }]),
        }
    }

    pub fn from_atom(atom: usize) -> Self {
        Self(smallvec![Term { atoms: smallvec![atom], coefficient: 1 }])
    }

    /// Creates the sum of `terms`, or returns `None` if it exceeds the size limits.
    pub fn from_terms(terms: impl IntoIterator<Item = Term>) -> Option<Self> {
        let mut terms: SmallVec<[Term; 4]> = terms.into_iter().collect();
        terms.sort_unstable_by(compare_terms);
        let mut merged = SmallVec::<[Term; 2]>::new();
        for term in terms {
            match merged.last_mut() {
                Some(last) if last.atoms == term.atoms => {
                    last.coefficient = last.coefficient.checked_add(term.coefficient)?;
                }
                _ => merged.push(term),
            }
        }
        merged.retain(|term| term.coefficient != 0);
        let degree = merged.last().map_or(0, |term| term.atoms.len());
        (merged.len() <= MAX_TERMS && degree <= MAX_DEGREE).then_some(Self(merged))
    }

    pub fn terms(&self) -> &[Term] {
        &self.0
    }

    /// Returns the constant term and the remaining terms.
    pub fn split_constant(&self) -> (i64, &[Term]) {
        match self.0.split_first() {
            Some((first, rest)) if first.atoms.is_empty() => (first.coefficient, rest),
            _ => (0, &self.0),
        }
    }

    pub fn atoms(&self) -> impl Iterator<Item = usize> + '_ {
        self.0.iter().flat_map(|term| term.atoms.iter().copied())
    }

    pub fn as_constant(&self) -> Option<i64> {
        let (constant, rest) = self.split_constant();
        rest.is_empty().then_some(constant)
    }

    /// Returns the atom if the polynomial is a single atom with coefficient 1.
    pub fn as_single_atom(&self) -> Option<usize> {
        match &self.0[..] {
            [Term { atoms, coefficient: 1 }] if atoms.len() == 1 => Some(atoms[0]),
            _ => None,
        }
    }

    /// Returns `self + other * scale`.
    pub fn add_scaled(&self, other: &Self, scale: i64) -> Option<Self> {
        let mut terms: SmallVec<[Term; 4]> = self.0.iter().cloned().collect();
        for term in &other.0 {
            terms.push(Term {
                atoms: term.atoms.clone(),
                coefficient: term.coefficient.checked_mul(scale)?,
            });
        }
        Self::from_terms(terms)
    }

    pub fn mul(&self, other: &Self) -> Option<Self> {
        let mut terms = SmallVec::<[Term; 4]>::new();
        for left in &self.0 {
            for right in &other.0 {
                let mut atoms: Monomial = left.atoms.iter().chain(&right.atoms).copied().collect();
                atoms.sort_unstable();
                terms.push(Term {
                    atoms,
                    coefficient: left.coefficient.checked_mul(right.coefficient)?,
                });
            }
        }
        Self::from_terms(terms)
    }

    /// Returns the quotient if long division leaves no remainder.
    pub fn divide_exactly(&self, divisor: &Self) -> Option<Self> {
        let lead = divisor.0.last()?;
        let mut rest = self.clone();
        let mut quotient = SmallVec::<[Term; 4]>::new();
        while let Some(mut step) = rest.0.last().cloned() {
            if step.coefficient.checked_rem(lead.coefficient)? != 0 || quotient.len() == MAX_TERMS {
                return None;
            }
            step.coefficient /= lead.coefficient;
            for atom in &lead.atoms {
                step.atoms.remove(step.atoms.iter().position(|other| other == atom)?);
            }
            rest = rest.add_scaled(&divisor.mul(&Self(smallvec![step.clone()]))?, -1)?;
            quotient.push(step);
        }
        Self::from_terms(quotient)
    }
}
