//! Estimates the cost of a Loop or Scan whose inputs are all constant.
//!
//! If the body preserves the shapes of its loop-carried values, one traversal yields the cost of
//! every iteration. Otherwise each iteration is simulated with the integers that inference tracks,
//! which also finds the trip count of a loop that counts up to a bound.

use dlferry_codec::proto::GraphProto;
use dlferry_graph::{
    facts::{Contents, Fact, ITEM_BYTES, Sequence},
    graph::{Graph, GraphKind, NodeId, ROOT, ScopeId, ValueId, get_copy_name},
    infer::{Analysis, Driver, Functions},
    ops::{Cost, FirstIteration, Kind, MAX_STEPS, Purity},
    protos::make_untyped_value_info,
    symbols::{Sym, Symbols},
};

use crate::Reason;

/// Maximum number of node visits for one loop, over all iterations.
const MAX_VISITS: usize = 50_000;
/// The estimated overhead of starting one node or one iteration, in steps.
const STARTUP_STEPS: u64 = 4000;

/// Traverses a copy of one loop, and sums the costs of the nodes that would run.
struct CostEstimator<'a> {
    graph: &'a Graph,
    analysis: Analysis,
    symbols: &'a Symbols,
    driver: Driver<'a>,
    visit_count: usize,
}

/// Returns the cost of `node` including its results, or the reason why it cannot be evaluated. The
/// simulation uses a copy of the node, since the facts that it infers are valid for only one
/// iteration.
pub fn estimate_loop_cost(
    graph: &Graph,
    analysis: &Analysis,
    functions: &Functions<'_>,
    node: NodeId,
) -> Result<Cost, Reason> {
    let mut outer_values: Vec<_> =
        graph[node].inputs().chain(graph.list_captured_values(node)).collect();
    outer_values.sort_unstable();
    outer_values.dedup();
    let inputs = outer_values.iter().map(|&value| make_untyped_value_info(get_copy_name(value)));
    let loop_graph = GraphProto::new("loop", [graph.copy_node(node)], inputs, []);
    let copy = Graph::import(loop_graph, GraphKind::Model, &graph.imports)
        .map_err(|_| Reason::Unsupported)?;
    let initial = Analysis::new(&copy, functions, |tensor| Ok(Fact::from_header(tensor)));
    let mut copy_analysis = initial.map_err(|_| Reason::Unsupported)?;
    let symbols = &Symbols::default();
    for (&input, &value) in copy[ROOT].inputs.iter().zip(&outer_values) {
        copy_analysis[input] =
            to_static_fact(&analysis[value], symbols).ok_or(Reason::UnknownSize)?;
    }
    let driver = Driver::new(functions, symbols);
    CostEstimator { graph: &copy, analysis: copy_analysis, symbols, driver, visit_count: 0 }
        .estimate_scope(ROOT)
}

/// Returns `fact` without the symbols of the enclosing traversal, or `None` if its shape is not
/// static.
fn to_static_fact(fact: &Fact, symbols: &Symbols) -> Option<Fact> {
    let mut static_fact = match &fact.contents {
        Contents::Sequence(sequence) => {
            let items = sequence.items.as_ref()?.iter().map(|item| to_static_fact(item, symbols));
            let mut static_fact = Sequence::from_items(items.collect::<Option<_>>()?);
            static_fact.item.dtype = sequence.item.dtype;
            static_fact.into()
        }
        Contents::Integers(_) if fact.to_known_integers().is_none() => to_shape_fact(fact)?,
        _ if fact.shape().is_some() => fact.clone(),
        _ => return None,
    };
    static_fact.normalize(symbols);
    Some(static_fact)
}

fn to_shape_fact(fact: &Fact) -> Option<Fact> {
    Some(Fact::from_shape(fact.dtype, &fact.shape()?))
}

/// Adds `next` to `total`, for work that runs sequentially and can therefore reuse memory.
fn add_sequential_cost(total: &mut Cost, next: Cost) {
    total.steps = total.steps.saturating_add(next.steps);
    total.memory = total.memory.max(next.memory);
    total.needs_guard |= next.needs_guard;
    total.may_crash |= next.may_crash;
}

impl CostEstimator<'_> {
    fn estimate_scope(&mut self, scope: ScopeId) -> Result<Cost, Reason> {
        let mut total = Cost { steps: STARTUP_STEPS, ..Cost::default() };
        let mut memory = 0u64;
        self.visit_count += 1;
        for node in self.graph.iter_nodes(scope) {
            self.visit_count += 1;
            if self.visit_count > MAX_VISITS {
                return Err(Reason::Work);
            }
            let cost = match self.analysis[node].operator.kind {
                Kind::Loop | Kind::Scan => self.estimate_loop_node(node)?,
                Kind::If => self.estimate_if_node(node)?,
                _ => self.estimate_simple_node(node)?,
            };
            add_sequential_cost(&mut total, cost);
            memory = memory.saturating_add(cost.memory);
        }
        Ok(Cost { memory, ..total })
    }

    fn estimate_simple_node(&mut self, node: NodeId) -> Result<Cost, Reason> {
        self.driver.infer_node(self.graph, &mut self.analysis, node);
        match self.analysis[node].purity {
            Purity::Pure if self.analysis[node].operator.kind != Kind::Constant => {}
            Purity::Random => return Err(Reason::Random),
            Purity::Dequantizes => return Err(Reason::Quantized),
            _ => return Err(Reason::Unsupported),
        }
        let mut cost = self
            .driver
            .estimate_cost(self.graph, &self.analysis, node)
            .ok_or(Reason::UnknownSize)?;
        let node = &self.graph[node];
        let get_bytes = |value: ValueId| self.analysis[value].nbytes().unwrap_or(0);
        cost.memory = node.outputs().map(get_bytes).fold(cost.memory, u64::saturating_add);
        let accessed_bytes = node.inputs().map(get_bytes).fold(cost.memory, u64::saturating_add);
        cost.steps = cost.steps.saturating_add(accessed_bytes).saturating_add(STARTUP_STEPS);
        Ok(cost)
    }

    fn estimate_if_node(&mut self, node: NodeId) -> Result<Cost, Reason> {
        let untaken = self.analysis.get_known_branch(self.graph, node).map(|choice| choice.untaken);
        let mut total = Cost::default();
        for &branch in self.graph[node].subgraphs.iter().filter(|&&scope| Some(scope) != untaken) {
            add_sequential_cost(
                &mut total,
                self.symbols.with_subgraph_scope(|| self.estimate_scope(branch))?,
            );
        }
        self.driver.infer_node(self.graph, &mut self.analysis, node);
        Ok(total)
    }

    fn estimate_loop_node(&mut self, node: NodeId) -> Result<Cost, Reason> {
        let first = self.driver.get_first_iteration(self.graph, &self.analysis, node);
        let Some(first) = first else { return Err(Reason::Unsupported) };
        let [body] = self.graph[node].subgraphs[..] else { return Err(Reason::Unsupported) };
        let trip_count = first.max_trip_count.ok_or(Reason::UnknownSize)?;
        let is_loop = self.analysis[node].operator.kind == Kind::Loop;
        let initial_condition = match self.graph[node].input(1) {
            Some(condition) if is_loop => get_known_bool(&self.analysis[condition]),
            _ => Some(true),
        };
        let is_start_certain = initial_condition == Some(true);
        // If the body never runs, the shapes of the scan outputs depend on the runtime.
        let has_scan_outputs = first.carried.len() < self.graph[node].outputs.len();
        if has_scan_outputs && (trip_count < 1 || !is_start_certain) {
            return Err(Reason::UnknownSize);
        }
        let trip_count =
            if initial_condition == Some(false) { 0 } else { trip_count.max(0).unsigned_abs() };
        let mut run = LoopRun { node, body, is_loop, is_start_certain, first, scan_bytes: 0 };
        let mut cost = match self.estimate_uniform_iterations(&mut run, trip_count) {
            Some(cost) => cost,
            None => self.simulate_iterations(&mut run, trip_count)?,
        };
        cost.memory = cost.memory.saturating_add(run.scan_bytes);
        Ok(cost)
    }

    /// Returns the cost of all iterations from one traversal. Returns `None` if a loop-carried
    /// value changes shape, the work exceeds [`MAX_STEPS`], or a node needs a guard.
    fn estimate_uniform_iterations(&mut self, run: &mut LoopRun, trip_count: u64) -> Option<Cost> {
        let mut inputs = run.first.inputs.clone();
        for state in &run.first.carried {
            inputs[state.input] = to_shape_fact(&inputs[state.input])?;
        }
        run.begin_iteration(&mut inputs, self.symbols.make_dim());
        let (iteration_cost, results) = self.estimate_iteration(run, &inputs).ok()?;
        let keeps_shapes = run.first.carried.iter().all(|state| {
            results.get(state.output).and_then(to_shape_fact).as_ref() == Some(&inputs[state.input])
        });
        let total =
            Cost { steps: iteration_cost.steps.saturating_mul(trip_count), ..iteration_cost };
        if !keeps_shapes || total.steps > MAX_STEPS || total.needs_guard {
            return None;
        }
        run.scan_bytes = run.count_scan_output_bytes(&results).ok()?.saturating_mul(trip_count);
        self.set_results(run, &inputs);
        Some(total)
    }

    /// Returns the cost of all iterations by simulating each.
    fn simulate_iterations(&mut self, run: &mut LoopRun, trip_count: u64) -> Result<Cost, Reason> {
        let mut inputs = run.first.inputs.clone();
        let mut total = Cost::default();
        let mut is_end_certain = run.is_start_certain;
        for iteration in 0..trip_count {
            if self.visit_count > MAX_VISITS {
                return Err(Reason::Work);
            }
            run.begin_iteration(&mut inputs, Sym::Known(iteration as i64));
            let (cost, results) = self.estimate_iteration(run, &inputs)?;
            add_sequential_cost(&mut total, cost);
            run.scan_bytes = run.scan_bytes.saturating_add(run.count_scan_output_bytes(&results)?);
            for state in &run.first.carried {
                inputs[state.input] = results.get(state.output).ok_or(Reason::Unsupported)?.clone();
            }
            if run.is_loop
                && let Some(condition) = results.first()
            {
                match get_known_bool(condition) {
                    Some(true) => {}
                    Some(false) => break,
                    None => is_end_certain = false,
                }
            }
        }
        self.set_results(run, if is_end_certain { &inputs } else { &[] });
        Ok(total)
    }

    /// Traverses the body once, and returns its cost and its output facts.
    fn estimate_iteration(
        &mut self,
        run: &LoopRun,
        inputs: &[Fact],
    ) -> Result<(Cost, Vec<Fact>), Reason> {
        self.driver.set_inputs(self.graph, &mut self.analysis, run.body, inputs);
        let cost = self.symbols.with_subgraph_scope(|| self.estimate_scope(run.body))?;
        Ok((cost, self.graph.iter_outputs(run.body).map(|v| self.analysis[v].clone()).collect()))
    }

    /// Sets the facts of the loop's final values, which subsequent nodes need if the loop is
    /// nested.
    fn set_results(&mut self, run: &LoopRun, inputs: &[Fact]) {
        for (index, output) in self.graph[run.node].outputs.iter().enumerate() {
            let state = run.first.carried.get(index).and_then(|state| inputs.get(state.input));
            if let Some(output) = *output {
                self.analysis[output] = state.cloned().unwrap_or_default();
                self.analysis[output].normalize(self.symbols);
            }
        }
    }
}

/// The simulation state of one Loop or Scan.
struct LoopRun {
    node: NodeId,
    body: ScopeId,
    /// True for a Loop, whose body takes an iteration number and returns a condition.
    is_loop: bool,
    /// True if the initial condition is absent or known to be true.
    is_start_certain: bool,
    first: FirstIteration,
    /// The accumulated size of the scan outputs.
    scan_bytes: u64,
}

impl LoopRun {
    /// Sets the iteration number and a true condition in the `inputs` of a Loop's body.
    fn begin_iteration(&self, inputs: &mut [Fact], iteration: Sym) {
        if self.is_loop {
            inputs[0].contents = Contents::Integers([iteration].into());
            inputs[1].contents = Contents::Integers([Sym::Known(1)].into());
        }
    }

    /// Returns the memory for the scan outputs of one iteration. Each is counted twice:
    /// individually, and as part of the stacked result.
    fn count_scan_output_bytes(&self, results: &[Fact]) -> Result<u64, Reason> {
        let first_scan_output = self.first.carried.len() + usize::from(self.is_loop);
        let mut total = 0u64;
        for result in results.iter().skip(first_scan_output) {
            let bytes = result.nbytes().ok_or(Reason::UnknownSize)?;
            total = total.saturating_add(bytes.saturating_mul(2)).saturating_add(ITEM_BYTES);
        }
        Ok(total)
    }
}

fn get_known_bool(condition: &Fact) -> Option<bool> {
    let &[element] = condition.integers()? else { return None };
    Some(element.known()? != 0)
}
