//! Integers that are known only at run time, as polynomials over atoms.
//!
//! Expressions are interned as a [`Sym`], so `==` proves equality, but `!=` does not prove
//! inequality.
//!
//! An atom is a dimension, another unknown integer, or a function such as `min` of other symbols.
//! Addition and multiplication remain correct under int64 overflow. Every other operation first
//! checks, with `bounds.rs`, that its operands cannot have overflowed.
//!
//! The methods of [`Symbols`] are grouped into files by topic.

mod bounds;
mod equalities;
mod functions;
mod interval;
mod parse;
mod polynomial;
mod print;
#[cfg(test)]
mod tests;
mod zeros;

use std::{cell::RefCell, rc::Rc};

pub use equalities::Equality;
use foldhash::HashMap;
pub use interval::MAX_DIM_PRODUCT;
use interval::{Bounds, Constraints};
pub use parse::is_name_character;
use polynomial::Polynomial;
use smallvec::SmallVec;

/// A dimension, or an element of a small integer tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Sym {
    Known(i64),
    Expression(usize),
}

impl Sym {
    /// A placeholder for a dimension that differs between the items of a sequence or the iterations
    /// of a loop. The placeholder must be replaced with a new symbol before use.
    pub const VARIES: Self = Self::Expression(usize::MAX);

    pub fn known(self) -> Option<i64> {
        match self {
            Self::Known(value) => Some(value),
            Self::Expression(_) => None,
        }
    }

    /// Returns whether both symbols are constants with different values.
    pub fn differs_from(self, other: Self) -> bool {
        matches!((self, other), (Self::Known(a), Self::Known(b)) if a != b)
    }
}

impl From<i64> for Sym {
    fn from(value: i64) -> Self {
        Self::Known(value)
    }
}

/// The set of runs for which the inferred facts must be true.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum InferenceMode {
    /// Every run that a runtime completes. Constant folding requires this mode.
    #[default]
    Conservative,
    /// The runs that ONNX defines: dimensions with the same name are equal, and no integer
    /// overflows.
    AssumeValid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Function {
    /// Division that rounds down, as Python's `//`.
    FloorDiv,
    /// The remainder of that division, as Python's `%`.
    Mod,
    Min,
    Max,
    /// The dimension that the arguments broadcast to.
    Broadcast,
    /// An uninterpreted function, for which equal arguments produce equal results.
    Opaque(&'static str),
}

type Arguments = SmallVec<[Sym; 4]>;

/// The definition of an atom.
#[derive(Clone)]
enum AtomKind {
    Unknown,
    Named(Rc<str>),
    Applied(Function, Arguments),
}

/// A variable of the polynomials.
struct Atom {
    kind: AtomKind,
    /// The symbol whose polynomial is this atom alone.
    symbol: Sym,
    /// Whether the atom depends only on named dimensions.
    is_named: bool,
    /// A bit set of the named dimensions that the atom depends on. Beyond 64 names, bits are
    /// shared.
    names: u64,
}

/// The symbol table of one inference pass over a graph.
#[derive(Default)]
pub struct Symbols {
    pub mode: InferenceMode,
    table: RefCell<Table>,
}

#[derive(Default)]
struct Table {
    expressions: Vec<Polynomial>,
    /// The interned expressions that are not a single atom.
    compound: HashMap<Polynomial, Sym>,
    atoms: Vec<Atom>,
    applied: HashMap<(Function, Arguments), Sym>,
    named: HashMap<Rc<str>, Sym>,
    /// The number of atoms that are input dimensions, including unnamed ones.
    name_count: usize,
    constraints: Constraints,
    /// The recorded equalities, or `None` if they are not recorded.
    equalities: Option<Vec<Equality>>,
}

impl Symbols {
    pub fn new(mode: InferenceMode) -> Self {
        Self { mode, table: RefCell::default() }
    }

    /// Creates an unconstrained integer symbol.
    pub fn make_integer(&self) -> Sym {
        self.add_atom_symbol(AtomKind::Unknown, Bounds::INT64)
    }

    /// Creates a symbol for an unknown dimension.
    pub fn make_dim(&self) -> Sym {
        self.add_atom_symbol(AtomKind::Unknown, Bounds::DIM)
    }

    /// Creates a symbol that is 0 or 1.
    pub fn make_boolean(&self) -> Sym {
        self.add_atom_symbol(AtomKind::Unknown, Bounds::new(0, 1))
    }

    /// Returns the symbol for the dimension called `name`, creating it on first use.
    pub fn get_named_dim(&self, name: &str) -> Sym {
        if let Some(&symbol) = self.table.borrow().named.get(name) {
            return symbol;
        }
        let symbol = self.add_atom_symbol(AtomKind::Named(name.into()), Bounds::DIM);
        self.table.borrow_mut().named.insert(name.into(), symbol);
        symbol
    }

    /// Creates a symbol for an unnamed input dimension. [`is_named`](Self::is_named) is true for
    /// the symbol, because the inputs determine its value, but it cannot be formatted.
    pub fn make_unnamed_dim(&self) -> Sym {
        self.add_atom_symbol(AtomKind::Named("".into()), Bounds::DIM)
    }

    /// Returns an uninterpreted dimension that is equal for equal `function` and `arguments`.
    pub fn make_opaque_dim(&self, function: &'static str, arguments: &[Sym]) -> Sym {
        self.apply_function(Function::Opaque(function), arguments, Bounds::DIM)
    }

    /// Returns whether `symbol` depends only on constants and named dimensions.
    pub fn is_named(&self, symbol: Sym) -> bool {
        if symbol == Sym::VARIES {
            return false;
        }
        let table = self.table.borrow();
        self.get_polynomial(symbol).atoms().all(|atom| table.atoms[atom].is_named)
    }

    /// Returns whether `symbol` depends only on named dimensions that `other` also depends on.
    pub fn is_determined_by(&self, symbol: Sym, other: Sym) -> bool {
        self.is_named(symbol) && (self.get_name_bits(symbol) & !self.get_name_bits(other)) == 0
    }

    fn get_name_bits(&self, symbol: Sym) -> u64 {
        let polynomial = self.get_polynomial(symbol);
        let table = self.table.borrow();
        polynomial.atoms().fold(0, |names, atom| names | table.atoms[atom].names)
    }

    /// Returns the number of symbols created so far.
    pub fn symbol_count(&self) -> usize {
        self.table.borrow().expressions.len()
    }

    fn add_atom_symbol(&self, kind: AtomKind, bounds: Bounds) -> Sym {
        let is_named = match &kind {
            AtomKind::Named(_) => true,
            AtomKind::Unknown | AtomKind::Applied(Function::Opaque(_), _) => false,
            AtomKind::Applied(_, arguments) => {
                self.mode == InferenceMode::AssumeValid
                    && arguments.iter().all(|&argument| self.is_named(argument))
            }
        };
        let names = match &kind {
            AtomKind::Named(_) => {
                let mut table = self.table.borrow_mut();
                table.name_count += 1;
                1 << (table.name_count % 64)
            }
            AtomKind::Applied(_, arguments) if is_named => {
                arguments.iter().fold(0, |names, &argument| names | self.get_name_bits(argument))
            }
            _ => 0,
        };
        let table = &mut *self.table.borrow_mut();
        let symbol = Sym::Expression(table.expressions.len());
        table.expressions.push(Polynomial::from_atom(table.atoms.len()));
        table.atoms.push(Atom { kind, symbol, is_named, names });
        table.constraints.atoms.push(bounds);
        symbol
    }

    /// Returns the symbol for `function(arguments)`, and records that it is within `bounds`.
    fn apply_function(&self, function: Function, arguments: &[Sym], bounds: Bounds) -> Sym {
        if let Some(value) = bounds.as_constant() {
            return Sym::Known(value);
        }
        let key = (function, Arguments::from(arguments));
        let cached = self.table.borrow().applied.get(&key).copied();
        let symbol = cached.unwrap_or_else(|| {
            let symbol =
                self.add_atom_symbol(AtomKind::Applied(function, key.1.clone()), Bounds::INT64);
            self.table.borrow_mut().applied.insert(key, symbol);
            symbol
        });
        self.narrow_bounds(symbol, bounds);
        symbol
    }

    /// Returns the function and arguments of `symbol`, if it is a single function application.
    fn get_application(&self, symbol: Sym) -> Option<(Function, Arguments)> {
        self.get_atom_application(self.get_polynomial(symbol).as_single_atom()?)
    }

    fn get_atom_application(&self, atom: usize) -> Option<(Function, Arguments)> {
        match &self.table.borrow().atoms[atom].kind {
            AtomKind::Applied(function, arguments) => Some((*function, arguments.clone())),
            _ => None,
        }
    }

    fn get_polynomial(&self, symbol: Sym) -> Polynomial {
        match symbol {
            Sym::Known(value) => Polynomial::from_constant(value),
            Sym::VARIES => self.get_polynomial(self.make_dim()),
            Sym::Expression(index) => self.table.borrow().expressions[index].clone(),
        }
    }

    /// Interns `polynomial`. `None`, which represents a polynomial over the size limit, becomes a
    /// new integer symbol.
    fn intern(&self, polynomial: Option<Polynomial>) -> Sym {
        let Some(polynomial) = polynomial else { return self.make_integer() };
        if let Some(value) = polynomial.as_constant() {
            return Sym::Known(value);
        }
        let Table { expressions, compound, atoms, .. } = &mut *self.table.borrow_mut();
        if let Some(atom) = polynomial.as_single_atom() {
            return atoms[atom].symbol;
        }
        *compound.entry(polynomial).or_insert_with_key(|polynomial| {
            expressions.push(polynomial.clone());
            Sym::Expression(expressions.len() - 1)
        })
    }

    pub fn add(&self, a: Sym, b: impl Into<Sym>) -> Sym {
        match (a, b.into()) {
            (Sym::Known(a), Sym::Known(b)) => self.make_checked_result(a.checked_add(b)),
            (a, Sym::Known(0)) | (Sym::Known(0), a) => a,
            (a, b) => self.intern(self.get_polynomial(a).add_scaled(&self.get_polynomial(b), 1)),
        }
    }

    pub fn sub(&self, a: Sym, b: impl Into<Sym>) -> Sym {
        match (a, b.into()) {
            (Sym::Known(a), Sym::Known(b)) => self.make_checked_result(a.checked_sub(b)),
            (a, b) => self.intern(self.get_polynomial(a).add_scaled(&self.get_polynomial(b), -1)),
        }
    }

    pub fn mul(&self, a: Sym, b: impl Into<Sym>) -> Sym {
        match (a, b.into()) {
            (Sym::Known(a), Sym::Known(b)) => self.make_checked_result(a.checked_mul(b)),
            (a, Sym::Known(1)) | (Sym::Known(1), a) => a,
            (a, b) => self.intern(self.get_polynomial(a).mul(&self.get_polynomial(b))),
        }
    }

    pub fn sum(&self, terms: &[Sym]) -> Sym {
        terms.iter().fold(Sym::Known(0), |sum, &term| self.add(sum, term))
    }

    pub fn product(&self, factors: &[Sym]) -> Sym {
        factors.iter().fold(Sym::Known(1), |product, &factor| self.mul(product, factor))
    }

    /// Returns the `q` for which `q * b == a`, if polynomial division finds one.
    pub fn divide_exactly(&self, a: Sym, b: Sym) -> Option<Sym> {
        let quotient = self.get_polynomial(a).divide_exactly(&self.get_polynomial(b))?;
        Some(self.intern(Some(quotient)))
    }

    /// Converts the result of checked arithmetic to a symbol. Overflow produces a new integer
    /// symbol.
    fn make_checked_result(&self, value: Option<i64>) -> Sym {
        value.map_or_else(|| self.make_integer(), Sym::Known)
    }
}
