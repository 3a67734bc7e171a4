//! Formats a symbol as a Python expression.

use super::{AtomKind, Function, Sym, Symbols, is_name_character, polynomial::Term};

/// The maximum length of an expression. A longer one is reported as unknown.
pub const MAX_LEN: usize = 512;

const RESERVED: &str = "False None True and as assert async await break class continue def del \
    elif else except finally for from global if import in is lambda max min nonlocal not or pass \
    raise return try while with yield";

/// Returns whether `name` can appear inside an expression without parentheses.
fn is_plain_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_alphabetic() || first == '_')
        && name.chars().all(is_name_character)
        && !RESERVED.split(' ').any(|word| word == name)
}

/// The syntactic position of an expression, which determines whether it needs parentheses.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    /// The whole text, or a function argument.
    Outermost,
    /// The first operand of a product or quotient.
    Leading,
    /// Any other operand of a product or quotient.
    Factor,
}

struct Printer<'a> {
    symbols: &'a Symbols,
    text: String,
    /// The remaining number of subexpressions, which bounds the recursion depth.
    budget: usize,
}

impl Symbols {
    /// Formats `symbol` as an expression over dimension names, if it depends only on those.
    pub fn format_expression(&self, symbol: Sym) -> Option<String> {
        if !self.is_named(symbol) {
            return None;
        }
        if let Some(atom) = self.get_polynomial(symbol).as_single_atom()
            && let AtomKind::Named(name) = &self.table.borrow().atoms[atom].kind
        {
            return (!name.is_empty()).then(|| name.to_string());
        }
        let mut printer = Printer { symbols: self, text: String::new(), budget: MAX_LEN / 4 };
        printer.write_sum(symbol, Precedence::Outermost)?;
        (printer.text.len() <= MAX_LEN).then_some(printer.text)
    }
}

impl Printer<'_> {
    fn write_sum(&mut self, symbol: Sym, precedence: Precedence) -> Option<()> {
        self.budget = self.budget.checked_sub(1)?;
        let polynomial = self.symbols.get_polynomial(symbol);
        if let Some(atom) = polynomial.as_single_atom() {
            return self.write_atom(atom, precedence);
        }
        let mut terms: Vec<&Term> = polynomial.terms().iter().rev().collect();
        terms.sort_by_key(|term| term.coefficient < 0);
        let needs_parentheses = match terms[..] {
            [] => false,
            [only] if only.coefficient > 0 => {
                precedence == Precedence::Factor && !only.atoms.is_empty()
            }
            _ => precedence > Precedence::Outermost,
        };
        if needs_parentheses {
            self.text += "(";
        }
        if terms.is_empty() {
            self.text += "0";
        }
        for (index, term) in terms.into_iter().enumerate() {
            self.write_term(term, index == 0)?;
        }
        if needs_parentheses {
            self.text += ")";
        }
        Some(())
    }

    fn write_term(&mut self, term: &Term, is_first: bool) -> Option<()> {
        self.text += match (is_first, term.coefficient < 0) {
            (true, false) => "",
            (true, true) => "-",
            (false, false) => " + ",
            (false, true) => " - ",
        };
        let has_number = term.coefficient.unsigned_abs() != 1 || term.atoms.is_empty();
        if has_number {
            self.text += &term.coefficient.unsigned_abs().to_string();
        }
        // A leading minus binds more tightly than a division does.
        let is_alone = !has_number && term.atoms.len() == 1 && !(is_first && term.coefficient < 0);
        for (index, &atom) in term.atoms.iter().enumerate() {
            if has_number || index > 0 {
                self.text += " * ";
            }
            self.write_atom(atom, if is_alone { Precedence::Leading } else { Precedence::Factor })?;
        }
        Some(())
    }

    fn write_atom(&mut self, atom: usize, precedence: Precedence) -> Option<()> {
        let kind = self.symbols.table.borrow().atoms[atom].kind.clone();
        let (function, arguments) = match kind {
            AtomKind::Named(name) if !name.is_empty() => {
                let [open, close] = if is_plain_name(&name) { ["", ""] } else { ["(", ")"] };
                self.text.extend([open, &name, close]);
                return Some(());
            }
            AtomKind::Applied(function, arguments) => (function, arguments),
            _ => return None,
        };
        let are_positive = arguments.iter().all(|&dim| self.symbols.is_at_least(dim, 1));
        match function {
            Function::Min => return self.write_call("min", &arguments),
            Function::Max => return self.write_call("max", &arguments),
            Function::Broadcast if are_positive => return self.write_call("max", &arguments),
            _ => {}
        }
        if precedence == Precedence::Factor {
            self.text += "(";
        }
        if function == Function::Broadcast {
            // Dimensions broadcast to their maximum, unless one of them is 0.
            self.write_call("max", &arguments)?;
            self.text += " * ";
            self.write_call("min", &[&arguments[..], &[Sym::Known(1)]].concat())?;
        } else {
            self.write_sum(arguments[0], Precedence::Leading)?;
            self.text += if function == Function::Mod { " % " } else { " // " };
            self.write_sum(arguments[1], Precedence::Factor)?;
        }
        if precedence == Precedence::Factor {
            self.text += ")";
        }
        Some(())
    }

    fn write_call(&mut self, name: &str, arguments: &[Sym]) -> Option<()> {
        self.text += name;
        for (index, &argument) in arguments.iter().enumerate() {
            self.text += if index == 0 { "(" } else { ", " };
            self.write_sum(argument, Precedence::Outermost)?;
        }
        self.text += ")";
        Some(())
    }
}
