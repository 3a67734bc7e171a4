//! A recursive-descent parser for expressions over dimension names, such as `2 * n + 1`.

use super::{Sym, Symbols, print::MAX_LEN};

/// The maximum nesting depth of parentheses and unary minus signs.
const MAX_DEPTH: usize = 64;

/// Returns whether `character` may occur in a name without parentheses, as in `x.shape[2]`.
pub fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_.[]".contains(character)
}

struct Parser<'a> {
    symbols: &'a Symbols,
    resolve_name: &'a dyn Fn(&str) -> Option<Sym>,
    rest: &'a str,
    depth: usize,
}

impl Symbols {
    /// Parses `text`, which may contain integers, `+ - * // %`, `min`, `max`, parentheses, and
    /// names that `resolve_name` resolves.
    pub fn parse(&self, text: &str, resolve_name: &dyn Fn(&str) -> Option<Sym>) -> Option<Sym> {
        if text.len() > 4 * MAX_LEN {
            return None;
        }
        let mut parser = Parser { symbols: self, resolve_name, rest: text, depth: 0 };
        let value = parser.parse_sum()?;
        parser.rest.trim().is_empty().then_some(value)
    }
}

impl<'a> Parser<'a> {
    /// Consumes `token` if `rest` starts with it, and returns whether it did.
    fn consume_token(&mut self, token: &str) -> bool {
        let Some(rest) = self.rest.trim_start().strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    fn parse_sum(&mut self) -> Option<Sym> {
        let mut sum = self.parse_product()?;
        loop {
            if self.consume_token("+") {
                sum = self.symbols.add(sum, self.parse_product()?);
            } else if self.consume_token("-") {
                sum = self.symbols.sub(sum, self.parse_product()?);
            } else {
                return Some(sum);
            }
        }
    }

    fn parse_product(&mut self) -> Option<Sym> {
        let mut product = self.parse_nested(Self::parse_factor)?;
        loop {
            if self.consume_token("*") {
                product = self.symbols.mul(product, self.parse_nested(Self::parse_factor)?);
            } else if self.consume_token("//") {
                product = self.symbols.floor_div(product, self.parse_nested(Self::parse_factor)?);
            } else if self.consume_token("%") {
                product = self.symbols.modulo(product, self.parse_nested(Self::parse_factor)?);
            } else {
                return Some(product);
            }
        }
    }

    fn parse_nested(&mut self, parse: fn(&mut Self) -> Option<Sym>) -> Option<Sym> {
        if self.depth == MAX_DEPTH {
            return None;
        }
        self.depth += 1;
        let value = parse(self);
        self.depth -= 1;
        value
    }

    fn parse_factor(&mut self) -> Option<Sym> {
        if self.consume_token("-") {
            return Some(self.symbols.mul(self.parse_nested(Self::parse_factor)?, -1));
        }
        if self.consume_token("(") {
            // Any other name is written in parentheses, as in `(batch size)`.
            if let Some((name, rest)) = self.rest.split_once(')')
                && let Some(symbol) = (self.resolve_name)(name)
            {
                self.rest = rest;
                return Some(symbol);
            }
            let inner = self.parse_sum()?;
            return self.consume_token(")").then_some(inner);
        }
        let combine = match self.read_word() {
            "min" if self.consume_token("(") => Symbols::min,
            "max" if self.consume_token("(") => Symbols::max,
            word => return word.parse().ok().map(Sym::Known).or_else(|| (self.resolve_name)(word)),
        };
        let mut result = self.parse_sum()?;
        while self.consume_token(",") {
            result = combine(self.symbols, result, self.parse_sum()?);
        }
        self.consume_token(")").then_some(result)
    }

    fn read_word(&mut self) -> &'a str {
        let rest = self.rest.trim_start();
        let end = rest.find(|character| !is_name_character(character));
        let (word, after) = rest.split_at(end.unwrap_or(rest.len()));
        self.rest = after;
        word
    }
}
