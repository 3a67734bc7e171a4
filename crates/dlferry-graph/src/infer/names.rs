//! Converts between symbols and user-visible dimension names.
//!
//! The names are the `dim_param`s of the model's inputs. Every other dimension is formatted as an
//! expression over those names.

use std::cell::RefCell;

use dlferry_bridge::{Dim, Result, ValueType, bail, error};
use dlferry_codec::proto::{GraphProto, TensorShapeProtoDimension, ValueInfoProto};
use foldhash::HashMap;

use crate::{
    dim_expressions::{is_identifier, iter_dim_names, parse_dim_expression},
    facts::Fact,
    fixed_dims::list_fixed_named_dims,
    protos::decode_text,
    symbols::{Sym, Symbols},
};

pub struct DimNames<'a> {
    symbols: &'a Symbols,
    /// The symbol for each dimension name of the inputs.
    named_dims: HashMap<String, Sym>,
    /// A cache for [`to_dim`](Self::to_dim).
    formatted: RefCell<HashMap<Sym, Dim>>,
}

impl<'a> DimNames<'a> {
    /// Collects the dimension names in the inputs of `original`. `fixed` is the same graph with the
    /// user's fixed dimensions applied.
    pub fn new(original: &GraphProto, fixed: &GraphProto, symbols: &'a Symbols) -> Result<Self> {
        let mut named_dims: HashMap<String, Sym> = HashMap::default();
        for (name, value) in list_fixed_named_dims(&original.input, &fixed.input) {
            if let Some(Sym::Known(other)) = named_dims.insert(name.clone(), value.into())
                && other != value
            {
                bail!(Shape, "the fixed shapes set dimension {name:?} to both {other} and {value}");
            }
        }
        let names = || iter_dim_names(&original.input).chain(iter_dim_names(&fixed.input));
        for name in names().filter(|name| is_identifier(name)) {
            named_dims.entry(name.into()).or_insert_with(|| symbols.get_named_dim(name));
        }
        // A name such as "past + length" is parsed as an expression if the inputs have those
        // dimensions.
        for name in names().filter(|name| !is_identifier(name)) {
            let symbol = parse_dim_expression(name, symbols, &|part| named_dims.get(part).copied());
            named_dims
                .entry(name.into())
                .or_insert_with(|| symbol.unwrap_or_else(|| symbols.get_named_dim(name)));
        }
        Ok(Self { symbols, named_dims, formatted: RefCell::default() })
    }

    pub fn get_symbol(&self, name: &str) -> Option<Sym> {
        self.named_dims.get(name).copied()
    }

    /// Returns the symbol for a dimension of an input.
    pub fn resolve_input_dim(&self, dim: &TensorShapeProtoDimension) -> Sym {
        let fixed = dim.dim_value.filter(|&value| value >= 0).map(Sym::Known);
        let named = || self.named_dims.get(decode_text(&dim.dim_param)).copied();
        fixed.or_else(named).unwrap_or_else(|| self.symbols.make_unnamed_dim())
    }

    pub fn to_value_type(&self, fact: &Fact) -> ValueType {
        fact.to_type(&|symbol| self.to_dim(symbol))
    }

    pub fn to_dim(&self, symbol: Sym) -> Dim {
        if let Sym::Known(value) = symbol {
            return Dim::Fixed(value);
        }
        let formatted = || self.symbols.format_expression(symbol).map_or(Dim::Unknown, Dim::Named);
        self.formatted.borrow_mut().entry(symbol).or_insert_with(formatted).clone()
    }

    /// Converts a type that a custom rule has returned to a fact.
    pub fn to_fact(&self, value_type: &ValueType) -> Result<Fact> {
        let Some(declared) = ValueInfoProto::new("", value_type)?.r#type else {
            return Ok(Fact::default());
        };
        let invalid_dim = RefCell::new(None);
        let resolve_name = |name: &str| self.named_dims.get(name).copied();
        let resolve_dim = |dim: &TensorShapeProtoDimension| {
            let symbol = match (dim.dim_value, decode_text(&dim.dim_param)) {
                (Some(value), _) => Some(Sym::Known(value)),
                (None, "") => Some(self.symbols.make_dim()),
                (None, dim_text) => {
                    resolve_name(dim_text).or_else(|| self.symbols.parse(dim_text, &resolve_name))
                }
            };
            match symbol {
                Some(symbol) if !self.symbols.is_negative(symbol) => symbol,
                _ => {
                    let dim_text =
                        dim.dim_value.map_or(decode_text(&dim.dim_param).into(), |n| n.to_string());
                    invalid_dim.replace(Some(dim_text));
                    self.symbols.make_dim()
                }
            }
        };
        let fact = Fact::from_declared_type(&declared, Some(&resolve_dim), self.symbols);
        match invalid_dim.into_inner() {
            None => Ok(fact),
            Some(dim_text) => Err(error!(
                Shape,
                "expected a non-negative number or an expression over the input dimension names, got {dim_text:?}"
            )),
        }
    }
}
