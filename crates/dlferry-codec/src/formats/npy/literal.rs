//! Parses the Python literal of an `.npy` header, which NumPy passes to `ast.literal_eval`.

use dlferry_bridge::{Error, Result, bail, error};

const MAX_DEPTH: usize = 32;

#[derive(Debug)]
pub(super) enum Literal {
    None,
    Bool(bool),
    Int(i64),
    Text(String),
    Tuple(Vec<Literal>),
    List,
    Dict(Vec<(Literal, Literal)>),
}

pub(super) fn parse_literal(text: &str) -> Result<Literal> {
    let mut parser = Parser { rest: text };
    let literal = parser.parse_value(0)?;
    parser.skip_whitespace();
    if !parser.rest.is_empty() {
        return Err(parser.make_syntax_error("the end of the header"));
    }
    Ok(literal)
}

struct Parser<'a> {
    rest: &'a str,
}

impl Parser<'_> {
    fn parse_value(&mut self, depth: usize) -> Result<Literal> {
        if depth > MAX_DEPTH {
            bail!(Limit, "the .npy header is nested more than {MAX_DEPTH} deep");
        }
        let parse_item = |parser: &mut Self| parser.parse_value(depth + 1);
        if self.consume_token("{") {
            let parse_entry = |parser: &mut Self| {
                let key = parse_item(parser)?;
                parser.expect_token(":")?;
                Ok((key, parse_item(parser)?))
            };
            return Ok(Literal::Dict(self.parse_items("}", parse_entry)?.0));
        }
        if self.consume_token("[") {
            return self.parse_items("]", parse_item).map(|_| Literal::List);
        }
        if self.consume_token("(") {
            let (mut items, has_comma) = self.parse_items(")", parse_item)?;
            let is_tuple = has_comma || items.is_empty();
            return Ok(if is_tuple { Literal::Tuple(items) } else { items.remove(0) });
        }
        let keywords = [
            ("None", Literal::None),
            ("True", Literal::Bool(true)),
            ("False", Literal::Bool(false)),
        ];
        if let Some((_, literal)) = keywords.into_iter().find(|(word, _)| self.consume_token(word))
        {
            return Ok(literal);
        }
        let Some(mut text) = self.parse_string()? else { return self.parse_integer() };
        while let Some(adjacent) = self.parse_string()? {
            text += &adjacent;
        }
        Ok(Literal::Text(text))
    }

    /// Parses comma-separated items up to `closing`. Also returns whether there was a comma.
    fn parse_items<T>(
        &mut self,
        closing: &str,
        parse_item: impl Fn(&mut Self) -> Result<T>,
    ) -> Result<(Vec<T>, bool)> {
        let (mut items, mut has_comma) = (Vec::new(), false);
        while !self.consume_token(closing) {
            items.push(parse_item(self)?);
            if !self.consume_token(",") {
                self.expect_token(closing)?;
                break;
            }
            has_comma = true;
        }
        Ok((items, has_comma))
    }

    fn parse_integer(&mut self) -> Result<Literal> {
        let sign = if !self.consume_token("+") && self.consume_token("-") { -1 } else { 1 };
        self.skip_whitespace();
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        let token = self.rest[..self.rest.len() - rest.len()].to_ascii_lowercase().replace('_', "");
        // Python 2 wrote an `L` after a long integer.
        let token = token.trim_end_matches('l');
        let (digits, radix) = match token.split_at_checked(2) {
            Some(("0x", digits)) => (digits, 16),
            Some(("0o", digits)) => (digits, 8),
            Some(("0b", digits)) => (digits, 2),
            _ => (token, 10),
        };
        let value = i64::from_str_radix(digits, radix);
        let value = value.map_err(|_| self.make_syntax_error("a string, int64, bool or tuple"))?;
        self.rest = rest;
        self.consume_token("L");
        Ok(Literal::Int(sign * value))
    }

    /// Parses a string literal, or returns `None` if the next token is not one.
    fn parse_string(&mut self) -> Result<Option<String>> {
        self.skip_whitespace();
        let is_raw = self.rest.starts_with(['r', 'R']);
        let quoted = self.rest.strip_prefix(['u', 'U', 'r', 'R']).unwrap_or(self.rest);
        let mut quotes = ["'''", "\"\"\"", "'", "\""].into_iter();
        let Some(quote) = quotes.find(|quote| quoted.starts_with(quote)) else { return Ok(None) };
        let mut chars = quoted[quote.len()..].chars();
        let mut text = String::new();
        while !chars.as_str().starts_with(quote) {
            match chars.next() {
                Some('\\') if !is_raw => {
                    let (decoded, rest) = decode_escape(chars.as_str());
                    text.extend(decoded);
                    chars = rest.chars();
                }
                Some(c) => text.push(c),
                None => return Err(self.make_syntax_error("a terminated string")),
            }
        }
        self.rest = &chars.as_str()[quote.len()..];
        Ok(Some(text))
    }

    /// Skips whitespace, line continuations and comments.
    fn skip_whitespace(&mut self) {
        loop {
            self.rest = self.rest.trim_start_matches(|c: char| c.is_whitespace() || c == '\\');
            if !self.rest.starts_with('#') {
                return;
            }
            self.rest = self.rest.trim_start_matches(|c| c != '\n' && c != '\r');
        }
    }

    /// Consumes `token` if it comes next. Returns true if it was consumed.
    fn consume_token(&mut self, token: &str) -> bool {
        self.skip_whitespace();
        let Some(rest) = self.rest.strip_prefix(token) else { return false };
        self.rest = rest;
        true
    }

    fn expect_token(&mut self, token: &str) -> Result<()> {
        if self.consume_token(token) { Ok(()) } else { Err(self.make_syntax_error(token)) }
    }

    fn make_syntax_error(&self, expected: &str) -> Error {
        let actual: String = self.rest.trim().chars().take(24).collect();
        error!(Malformed, "the .npy header is malformed: expected {expected} at {actual:?}")
    }
}

/// Decodes the escape sequence that starts `text`, after its backslash, and returns the rest of
/// `text`. An escape that cannot be part of a key or dtype, such as `\t`, is kept verbatim.
fn decode_escape(text: &str) -> (Option<char>, &str) {
    let (digit_range, radix) = match text.chars().next() {
        Some('\n') => return (None, &text[1..]),
        Some(c @ ('\\' | '\'' | '"')) => return (Some(c), &text[1..]),
        Some('x') => (1..3, 16),
        Some('u') => (1..5, 16),
        Some('U') => (1..9, 16),
        _ => (0..text.chars().take(3).take_while(|c| c.is_digit(8)).count(), 8),
    };
    let code = text.get(digit_range.clone()).and_then(|code| u32::from_str_radix(code, radix).ok());
    match code.and_then(char::from_u32) {
        Some(c) => (Some(c), &text[digit_range.end..]),
        None => (Some('\\'), text),
    }
}
