//! Finds a model's requirements on its inputs beyond their declared types, and chooses dimensions
//! that meet those requirements.
//!
//! One inference pass records the [equalities](Equality) of the nodes that certainly run. A local
//! search then repairs each violated equality by changing one dimension. The result is only a
//! candidate, which a run must confirm.

use dlferry_bridge::Result;
use dlferry_codec::{Model, proto::ValueInfoProto};
use foldhash::{HashMap, HashSet};

use super::{Analysis, Driver, Functions, model::describe_constant, names::DimNames};
use crate::{
    dim_expressions::iter_dim_names,
    facts::Contents,
    graph::{Graph, GraphKind, NodeId, Origin, ROOT, ScopeId, ValueId},
    ops::{Arithmetic, Kind, list_length_inputs},
    symbols::{Equality, InferenceMode, Sym, Symbols},
    weights::WeightReader,
};

/// The maximum number of distinct equalities that the search considers.
const MAX_EQUALITIES: usize = 512;
/// The maximum number of passes over the equalities. A repair may violate an earlier equality.
const MAX_PASSES: usize = 3;
/// The maximum distance from a dimension's current value at which every value is tried.
const MAX_DISTANCE: i64 = 64;

/// The value of each named dimension.
type Dims = HashMap<String, i64>;

/// The requirements of a model on its inputs.
#[derive(Default)]
pub struct InputRequirements {
    symbols: Symbols,
    /// The symbol of each dimension name, which differs from the name if that is an expression.
    named_dims: Vec<(String, Sym)>,
    equalities: Vec<Equality>,
    /// The inputs whose elements must all have one value, with that value.
    elements: HashMap<String, Sym>,
}

/// Returns whether an input named `name` is an attention or padding mask, by convention.
pub fn is_mask_name(name: &str) -> bool {
    name.to_lowercase().trim_end_matches('s').ends_with("mask")
}

impl InputRequirements {
    /// Analyzes `model` with the input declarations `inputs`, in which each dynamic dimension has a
    /// name. `flags` has the values of its boolean inputs, which may select branches.
    pub fn new(model: &Model, inputs: &[ValueInfoProto], flags: &[(&str, bool)]) -> Result<Self> {
        let proto = model.proto();
        let mut main = proto.graph.as_deref().cloned().unwrap_or_default();
        main.input = inputs.to_vec();
        let symbols = Symbols::new(InferenceMode::AssumeValid);
        let names = DimNames::new(&main, &main, &symbols)?;
        let graph = &Graph::import(main, GraphKind::from_model(proto), &proto.opset_import)?;
        let functions = Functions::new(proto, WeightReader(model), &|_, _| false)?;
        let mut analysis = Analysis::new(graph, &functions, |t| describe_constant(t, model))?;
        let driver = Driver::new(&functions, &symbols);
        driver.init_inputs(graph, &mut analysis, &|dim| names.resolve_input_dim(dim));
        let flags: HashMap<&[u8], bool> = flags.iter().map(|&(n, v)| (n.as_bytes(), v)).collect();
        for &input in &graph[ROOT].inputs {
            if let Some(&flag) = flags.get(&graph[input].name[..]) {
                analysis[input].contents = Contents::Integers([Sym::Known(flag.into())].into());
            }
        }

        symbols.record_equalities();
        let mut finder =
            Finder { graph, analysis, symbols: &symbols, driver, elements: Vec::new() };
        finder.visit_scope(ROOT);
        let mut equalities = symbols.take_equalities();
        let mut seen = HashSet::default();
        equalities
            .retain(|e| e.sides.iter().all(|&side| symbols.is_named(side)) && seen.insert(*e));
        equalities.truncate(MAX_EQUALITIES);
        equalities.extend(finder.find_mask_equality(&equalities));
        let elements = finder.find_input_elements();
        let named_dims = iter_dim_names(inputs)
            .filter_map(|name| Some((name.to_owned(), names.get_symbol(name)?)))
            .collect();
        Ok(Self { symbols, named_dims, equalities, elements })
    }

    /// Changes the values in `dims` so that they meet the requirements, as far as possible. The
    /// dimensions in `fixed` keep their values.
    pub fn solve_dims(&self, dims: &mut Dims, fixed: &Dims) {
        // A fixed expression constrains its operands.
        let fixed_names = self.named_dims.iter().filter_map(|(name, symbol)| {
            Some(Equality { sides: [*symbol, Sym::Known(*fixed.get(name)?)], is_broadcast: false })
        });
        let mut equalities: Vec<Equality> = fixed_names.collect();
        equalities.extend(&self.equalities);
        for _ in 0..MAX_PASSES {
            let mut has_changed = false;
            for equality in &equalities {
                if let Some((name, value)) = self.find_repair(equality, &equalities, dims, fixed) {
                    dims.insert(name, value);
                    has_changed = true;
                }
            }
            if !has_changed {
                break;
            }
        }
        for (name, symbol) in self.named_dims.iter().filter(|(name, _)| !fixed.contains_key(name)) {
            if let Some(value @ 0..) = self.evaluate(*symbol, dims, None) {
                dims.insert(name.clone(), value);
            }
        }
    }

    /// Returns the value that each element of the input `name` must have with `dims`, if any.
    pub fn get_element(&self, name: &str, dims: &Dims) -> Option<i64> {
        self.evaluate(*self.elements.get(name)?, dims, None)
    }

    /// Evaluates `symbol` with `dims`, of which `change` overrides one.
    fn evaluate(&self, symbol: Sym, dims: &Dims, change: Option<(&str, i64)>) -> Option<i64> {
        self.symbols.evaluate(symbol, &mut |name| match change {
            Some((changed_name, value)) if changed_name == name => Some(value),
            _ => dims.get(name).copied(),
        })
    }

    /// Returns the values of both sides of `equality`, if they violate it.
    fn find_violation(
        &self,
        equality: &Equality,
        dims: &Dims,
        change: Option<(&str, i64)>,
    ) -> Option<[i64; 2]> {
        let [a, b] = equality.sides.map(|side| self.evaluate(side, dims, change));
        let values = [a?, b?];
        (a != b && !(equality.is_broadcast && values.contains(&1))).then_some(values)
    }

    /// If `dims` violates `equality`, returns the change of one dimension that satisfies it and
    /// leaves the fewest of `all_equalities` violated.
    fn find_repair(
        &self,
        equality: &Equality,
        all_equalities: &[Equality],
        dims: &Dims,
        fixed: &Dims,
    ) -> Option<(String, i64)> {
        let [a, b] = self.find_violation(equality, dims, None)?;
        let gap = a.saturating_sub(b);
        let find_value = |name: String| {
            let current = dims[&name];
            let nearby = (1..=MAX_DISTANCE).chain((-MAX_DISTANCE..0).rev());
            let steps = [gap, gap.saturating_neg()].into_iter().chain(nearby);
            let values = steps.filter_map(|step| current.checked_add(step)).chain([a, b, 1]);
            let value = values.filter(|&value| value > 0).chain([0]).find(|&value| {
                let [a, b] = equality.sides.map(|s| self.evaluate(s, dims, Some((&name, value))));
                // An empty cache is a solution, but an empty batch would satisfy any product.
                a.is_some() && a == b && (value > 0 || a != Some(0))
            })?;
            let is_violated = |other: &&Equality| {
                self.find_violation(other, dims, Some((&name, value))).is_some()
            };
            let violation_count = all_equalities.iter().filter(is_violated).count();
            Some(((value == 0, violation_count, -value), name))
        };
        let names = list_names(&self.symbols, equality).into_iter();
        let free_names = names.filter(|name| dims.contains_key(name) && !fixed.contains_key(name));
        let ((.., negated_value), name) = free_names.filter_map(find_value).min_by_key(|r| r.0)?;
        Some((name, -negated_value))
    }
}

/// Lists the named dimensions that occur in `equality`.
fn list_names(symbols: &Symbols, equality: &Equality) -> Vec<String> {
    let mut names = Vec::new();
    for side in equality.sides {
        symbols.evaluate(side, &mut |name| {
            if !names.iter().any(|other| other == name) {
                names.push(name.to_owned());
            }
            Some(2)
        });
    }
    names
}

struct Finder<'a> {
    graph: &'a Graph,
    analysis: Analysis,
    symbols: &'a Symbols,
    driver: Driver<'a>,
    /// The lengths that nodes consume and inference cannot compute, each with a valid value.
    elements: Vec<(ValueId, Sym)>,
}

impl Finder<'_> {
    /// Infers `scope`, which certainly runs, as does the taken branch of an If in it.
    fn visit_scope(&mut self, scope: ScopeId) {
        let Self { graph, symbols, driver, .. } = *self;
        for node in graph.iter_nodes(scope) {
            if let Some(branch) = self.analysis.get_known_branch(graph, node) {
                self.visit_scope(branch.taken);
            } else {
                for &inner in &graph[node].subgraphs {
                    symbols.with_subgraph_scope(|| {
                        driver.enter_subgraph(graph, &mut self.analysis, node, inner);
                        driver.infer_scope(graph, &mut self.analysis, inner);
                    });
                }
            }
            driver.infer_node(graph, &mut self.analysis, node);
            let lengths =
                self.analysis.with_inference_context(graph, symbols, node, list_length_inputs);
            for (index, expected) in lengths.into_iter().flatten() {
                let Some(input) = graph[node].input(index) else { continue };
                match self.analysis[input].integers() {
                    Some(&[actual]) if symbols.is_named(actual) => {
                        symbols.require_equal(actual, expected);
                    }
                    _ => self.elements.push((input, expected)),
                }
            }
        }
    }

    /// Traces each length back to the graph inputs. An input from which a length is computed,
    /// instead of copied, is a mask that must be all ones.
    fn find_input_elements(mut self) -> HashMap<String, Sym> {
        let mut elements = HashMap::default();
        let mut seen = HashSet::default();
        while let Some((value, expected)) = self.elements.pop() {
            let is_shape = |node: NodeId| self.analysis[node].operator.kind == Kind::Shape;
            match self.graph[value].origin {
                _ if self.analysis[value].is_float() || !seen.insert(value) => {}
                Origin::Input => _ = elements.insert(self.graph[value].name.to_string(), expected),
                Origin::Node(node) if !is_shape(node) => {
                    let arithmetic = self.analysis[node].operator.arithmetic;
                    let is_copy = matches!(arithmetic, Arithmetic::None | Arithmetic::Cast);
                    let expected = if is_copy { expected } else { Sym::Known(1) };
                    self.elements.extend(self.graph[node].inputs().map(|input| (input, expected)));
                }
                _ => {}
            }
        }
        elements
    }

    /// Equates the length of a mask with that of the returned key-value cache, if no equality and
    /// no other input constrains it. A model that gathers from its mask requires that only at run
    /// time.
    fn find_mask_equality(&self, equalities: &[Equality]) -> Option<Equality> {
        let get_dims = |value: ValueId| -> Option<&[Sym]> { self.analysis[value].dims.as_deref() };
        let cache_len =
            self.graph.iter_outputs(ROOT).find_map(|output| match get_dims(output)? {
                &[.., _, _, len, _] if Sym::known(len).is_none() => Some(len),
                _ => None,
            })?;
        let (masks, others): (Vec<ValueId>, Vec<ValueId>) = (self.graph[ROOT].inputs.iter())
            .partition(|&&input| is_mask_name(&self.graph[input].name.to_string()));
        let other_dims: HashSet<&Sym> = others.into_iter().filter_map(get_dims).flatten().collect();
        let constrained: HashSet<Sym> = (equalities.iter())
            .flat_map(|equality| list_names(self.symbols, equality))
            .map(|name| self.symbols.get_named_dim(&name))
            .collect();
        let mask_len = masks.into_iter().filter_map(|mask| get_dims(mask)?.last()).find(|len| {
            len.known().is_none() && !other_dims.contains(len) && !constrained.contains(len)
        })?;
        Some(Equality { sides: [*mask_len, cache_len], is_broadcast: false })
    }
}
