//! Division, minimum, maximum and broadcasting, each simplified as far as bounds allow.
//!
//! None of these functions is a polynomial. A result that cannot be simplified becomes an atom,
//! and the same function of the same arguments always produces the same atom.

use smallvec::SmallVec;

use super::{
    Equality, Function, InferenceMode, Sym, Symbols,
    interval::Bounds,
    polynomial::{Polynomial, Term},
};

/// The maximum operand count of a broadcast that is flattened into an enclosing broadcast.
const MAX_BROADCAST: usize = 8;

fn compute_gcd(a: i64, b: i64) -> i64 {
    if b == 0 { a } else { compute_gcd(b, a.rem_euclid(b)) }
}

impl Symbols {
    /// Returns an uninterpreted integer that is equal for equal `function` and `arguments`.
    fn make_opaque_integer(&self, function: &'static str, arguments: &[Sym]) -> Sym {
        self.apply_function(Function::Opaque(function), arguments, Bounds::INT64)
    }

    /// Divides, rounding towards zero as ONNX's Div does.
    pub fn div(&self, a: Sym, b: impl Into<Sym>) -> Sym {
        let b = b.into();
        if let (Sym::Known(a), Sym::Known(b)) = (a, b) {
            return self.make_checked_result(a.checked_div(b));
        }
        if !self.is_at_least(b, 0) {
            return self.make_opaque_integer("div", &[a, b]);
        }
        if self.is_at_least(a, 0) {
            return self.floor_div(a, b);
        }
        if let Some(quotient) = self.divide_without_remainder(a, b) {
            return quotient;
        }
        if self.mode == InferenceMode::Conservative {
            return self.make_opaque_integer("div", &[a, b]);
        }
        // The sign of `a` is unknown, so this is `max(a, 0) // b - max(-a, 0) // b`.
        let part = |dividend| self.floor_div(self.max(dividend, Sym::Known(0)), b);
        self.sub(part(a), part(self.mul(a, -1)))
    }

    /// Returns `a / b` if the remainder is 0 and neither operand can have overflowed.
    fn divide_without_remainder(&self, a: Sym, b: Sym) -> Option<Sym> {
        let quotient = self.divide_exactly(a, b)?;
        (self.is_exact(a) && self.is_exact(b)).then_some(quotient)
    }

    /// Divides by the positive number `b`, rounding up.
    pub fn ceil_div(&self, a: Sym, b: i64) -> Sym {
        match a {
            Sym::Known(a) if b > 0 => Sym::Known(a.div_euclid(b) + i64::from(a.rem_euclid(b) > 0)),
            _ => self.add(self.floor_div(self.sub(a, 1), b), 1),
        }
    }

    /// Divides, rounding down. `b` is assumed to be nonzero.
    pub fn floor_div(&self, a: Sym, b: impl Into<Sym>) -> Sym {
        let b = b.into();
        if let (Sym::Known(a), Sym::Known(b @ 1..)) = (a, b) {
            return Sym::Known(a.div_euclid(b));
        }
        if b == Sym::Known(0) {
            return self.make_integer();
        }
        if let Some(quotient) = self.divide_without_remainder(a, b) {
            return quotient;
        }
        if let Sym::Known(divisor @ 1..) = b
            && let Some(simplified) = self.simplify_quotient(a, divisor)
        {
            return simplified;
        }
        self.make_quotient_atom(a, b)
    }

    /// Returns `a // b` as an atom, without simplification.
    fn make_quotient_atom(&self, a: Sym, b: Sym) -> Sym {
        let Bounds { lower, upper } = self.get_bounds(a);
        let bounds = match b {
            Sym::Known(b @ 1..) => {
                Bounds { lower: lower.div_euclid(b.into()), upper: upper.div_euclid(b.into()) }
            }
            _ if self.is_at_least(b, 0) => Bounds { lower: lower.min(0), upper: upper.max(0) },
            _ => Bounds::INT64,
        };
        self.apply_function(Function::FloorDiv, &[a, b], bounds)
    }

    /// Splits `a` into `whole * divisor + rest`, where no term of `rest` is a multiple of
    /// `divisor`.
    fn split_multiples(&self, a: Sym, divisor: i64) -> Option<(Sym, Polynomial)> {
        let polynomial = self.get_polynomial(a);
        self.get_exact_bounds(&polynomial)?;
        let is_multiple = |term: &&Term| term.atoms.is_empty() || term.coefficient % divisor == 0;
        let multiples = polynomial.terms().iter().filter(is_multiple);
        let whole = Polynomial::from_terms(multiples.map(|term| Term {
            coefficient: term.coefficient.div_euclid(divisor),
            ..term.clone()
        }))?;
        let rest = polynomial.add_scaled(&whole, -divisor)?;
        self.get_exact_bounds(&rest)?;
        Some((self.intern(Some(whole)), rest))
    }

    /// Simplifies `a // divisor`: factors out multiples of `divisor`, cancels a common factor, and
    /// merges `x // p // q` into `x // (p * q)`.
    fn simplify_quotient(&self, a: Sym, divisor: i64) -> Option<Sym> {
        let (whole, rest) = self.split_multiples(a, divisor)?;
        let (constant, terms) = rest.split_constant();
        let common =
            terms.iter().fold(divisor, |common, term| compute_gcd(term.coefficient, common));
        let terms = terms
            .iter()
            .map(|term| Term { coefficient: term.coefficient / common, ..term.clone() });
        let sum = self.intern(Polynomial::from_terms(terms));
        let constant = constant / common;
        let divisor = divisor / common;
        if let Some((Function::FloorDiv, inner)) = self.get_application(sum)
            && let [dividend, Sym::Known(first @ 1..)] = inner[..]
            && let Some(merged_divisor) = first.checked_mul(divisor)
            && self.is_exact(self.add(dividend, constant * first))
        {
            let merged = self.floor_div(self.add(dividend, constant * first), merged_divisor);
            // Propagate the recorded bounds of the inner quotient to the merged one.
            let Bounds { lower, upper } = self.get_bounds(self.add(sum, constant));
            let [lower, upper] = [lower, upper].map(|bound| bound.div_euclid(divisor.into()));
            self.narrow_bounds(merged, Bounds { lower, upper });
            return Some(self.add(whole, merged));
        }
        Some(self.add(whole, self.make_quotient_atom(self.add(sum, constant), divisor.into())))
    }

    /// Returns the remainder of [`floor_div`](Self::floor_div). `b` is assumed to be nonzero.
    pub fn modulo(&self, a: Sym, b: Sym) -> Sym {
        if let (Sym::Known(a), Sym::Known(b @ 1..)) = (a, b) {
            return Sym::Known(a.rem_euclid(b));
        }
        if !self.is_at_least(b, 0) || b == Sym::Known(0) {
            return self.make_opaque_integer("mod", &[a, b]);
        }
        if self.divide_without_remainder(a, b).is_some() {
            return Sym::Known(0);
        }
        let split = b.known().and_then(|divisor| self.split_multiples(a, divisor));
        let a = split.map_or(a, |(_, rest)| self.intern(Some(rest)));
        // `-(dim % m) % m` pads `dim` to a multiple of `m`. It is rewritten as `ceil(dim / m) * m -
        // dim`, so that adding `dim` simplifies to a multiple of `m`.
        if let Some((Function::Mod, inner)) = self.get_application(self.mul(a, -1))
            && let [dim, Sym::Known(multiple)] = inner[..]
            && inner[1] == b
            && self.mode == InferenceMode::AssumeValid
        {
            let padding = self.sub(self.mul(self.ceil_div(dim, multiple), multiple), dim);
            self.narrow_bounds(padding, Bounds::new(0, multiple - 1));
            return padding;
        }
        if self.is_at_least(a, 0) && self.is_lt(a, b) {
            return a;
        }
        self.apply_function(
            Function::Mod,
            &[a, b],
            Bounds { lower: 0, upper: self.get_bounds(b).upper - 1 },
        )
    }

    /// Returns a simpler expression that is 0 if and only if `sum`, a sum of dimensions, is 0.
    fn simplify_zero_test(&self, sum: Sym) -> Option<Sym> {
        let polynomial = self.get_polynomial(sum);
        self.get_exact_bounds(&polynomial)?;
        let mut parts = SmallVec::<[Sym; 4]>::new();
        for term in polynomial.terms() {
            let part =
                self.intern(Polynomial::from_terms([Term { coefficient: 1, ..term.clone() }]));
            if term.coefficient < 0 || !self.is_at_least(part, 0) {
                return None;
            }
            parts.push(match self.get_application(part) {
                Some((Function::Min, inner)) if inner[1] == Sym::Known(1) => inner[0],
                _ => part,
            });
        }
        parts.sort_unstable();
        parts.dedup();
        let simpler = self.sum(&parts);
        self.is_at_least(simpler, 0).then_some(simpler)
    }

    pub fn min(&self, a: Sym, b: Sym) -> Sym {
        // `min(sum, 1)` depends only on whether the sum is 0. Here and below, `a.max(b)` and
        // `a.min(b)` put the operands in canonical order, with an expression before a constant.
        let (a, b) = match (a.max(b), a.min(b)) {
            (sum @ Sym::Expression(_), one @ Sym::Known(1)) => {
                (self.simplify_zero_test(sum).unwrap_or(sum), one)
            }
            _ => (a, b),
        };
        if self.is_le(a, b) {
            return a;
        } else if self.is_le(b, a) {
            return b;
        }
        let (first, second) = (self.get_bounds(a), self.get_bounds(b));
        let bounds =
            Bounds { lower: first.lower.min(second.lower), upper: first.upper.min(second.upper) };
        self.apply_function(Function::Min, &[a.max(b), a.min(b)], bounds)
    }

    pub fn max(&self, a: Sym, b: Sym) -> Sym {
        if self.is_le(b, a) {
            return a;
        } else if self.is_le(a, b) {
            return b;
        }
        let (first, second) = (self.get_bounds(a), self.get_bounds(b));
        let bounds =
            Bounds { lower: first.lower.max(second.lower), upper: first.upper.max(second.upper) };
        self.apply_function(Function::Max, &[a.max(b), a.min(b)], bounds)
    }

    /// Returns 1 if `a < b`, and 0 otherwise.
    pub fn compare_less(&self, a: Sym, b: Sym) -> Sym {
        self.make_indicator(a, 1, b)
    }

    /// Returns 1 if `a <= b`, and 0 otherwise.
    pub fn compare_less_or_equal(&self, a: Sym, b: Sym) -> Sym {
        self.make_indicator(a, 0, b)
    }

    /// Returns 1 if `a + gap <= b`, and 0 otherwise.
    fn make_indicator(&self, a: Sym, gap: i64, b: Sym) -> Sym {
        if self.is_le_with_gap(a, gap, b) {
            return Sym::Known(1);
        } else if self.is_le_with_gap(b, 1 - gap, a) {
            return Sym::Known(0);
        } else if self.mode == InferenceMode::Conservative {
            return self.make_boolean();
        }
        let margin = self.add(self.sub(b, a), 1 - gap);
        self.min(self.max(margin, Sym::Known(0)), Sym::Known(1))
    }

    /// Returns the dimension that `a` and `b` broadcast to, or `None` if they are provably
    /// incompatible.
    pub fn broadcast(&self, a: Sym, b: Sym) -> Option<Sym> {
        if ![a, b].contains(&Sym::Known(1)) {
            self.add_equality(Equality { sides: [a, b], is_broadcast: true });
        }
        match (a, b) {
            _ if a == b => return Some(a),
            (Sym::Known(1), other) | (other, Sym::Known(1)) => return Some(other),
            (Sym::Known(_), Sym::Known(_)) => return None,
            (known @ Sym::Known(_), _) | (_, known @ Sym::Known(_)) => return Some(known),
            _ => {}
        }
        let (a, b) = if self.is_named(b) && !self.is_named(a) { (b, a) } else { (a, b) };
        for (dim, other) in [(a, b), (b, a)] {
            // A position embedding is sliced to `min(length, upper)`, and then broadcast with
            // `length`. That succeeds only if the length is at most `upper`.
            if let Some((Function::Min, bounded)) = self.get_application(other)
                && let [length, Sym::Known(upper @ 2..)] = bounded[..]
                && length == dim
            {
                self.narrow_bounds(dim, Bounds::new(0, upper));
                return Some(dim);
            }
        }
        if let Some(dim) = [a, b].into_iter().find(|&dim| self.is_at_least(dim, 2)) {
            return Some(dim);
        }
        let mut operands = SmallVec::<[Sym; MAX_BROADCAST]>::new();
        for side in [a, b] {
            match self.get_application(side) {
                Some((Function::Broadcast, arguments)) if arguments.len() <= MAX_BROADCAST => {
                    operands.extend(arguments)
                }
                _ => operands.push(side),
            }
        }
        operands.sort_unstable();
        operands.dedup();
        // `dim` and `replace_zero(dim, _)` broadcast to `dim`, so the second operand is redundant.
        let all_operands = operands.clone();
        operands.retain(|operand| {
            self.get_replace_zero_operand(*operand).is_none_or(|dim| !all_operands.contains(&dim))
        });
        if let [only] = operands[..] {
            return Some(only);
        }
        let are_positive = operands.iter().all(|&operand| self.is_at_least(operand, 1));
        let bounds = Bounds { lower: if are_positive { 1 } else { 0 }, ..Bounds::DIM };
        Some(self.apply_function(Function::Broadcast, &operands, bounds))
    }
}
