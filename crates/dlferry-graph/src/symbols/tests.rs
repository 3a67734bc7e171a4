//! Tests of simplifying, bounding, printing and parsing symbols.

use super::*;

fn parse_expression(symbols: &Symbols, text: &str) -> Sym {
    let resolve_name = |name: &str| (name.len() == 1).then(|| symbols.get_named_dim(name));
    symbols.parse(text, &resolve_name).unwrap()
}

fn simplify_expression(text: &str) -> String {
    let symbols = Symbols::new(InferenceMode::AssumeValid);
    symbols.format_expression(parse_expression(&symbols, text)).unwrap()
}

#[test]
fn simplify_produces_canonical_form() {
    for (text, expected) in [
        ("(n + 1) * (n - 1) + 1", "n * n"),
        ("(6 * n + 12) // 3", "2 * n + 4"),
        ("(n * m + m) // (n + 1)", "m"),
        ("((n - 10) // 5 + 1 - 3) // 2 + 1", "n // 10 - 1"),
        ("6 * n // 4", "3 * n // 2"),
        ("2 * (n // 2)", "2 * (n // 2)"),
        ("0 - n // 2", "-(n // 2)"),
        ("(4 * m + n + 8) % 4", "n % 4"),
        ("min(min(n, 8), n)", "min(n, 8)"),
        ("min(n // 2, n)", "n // 2"),
        ("max(n, 0)", "n"),
        ("n + (4 - n % 4) % 4", "4 * ((n + 3) // 4)"),
        ("min(2 * n + min(n, 1), 1)", "min(n, 1)"),
    ] {
        assert_eq!(simplify_expression(text), expected, "{text}");
    }
}

#[test]
fn parse_rejects_invalid_syntax() {
    let symbols = Symbols::new(InferenceMode::AssumeValid);
    let n = |name: &str| (name == "n").then(|| symbols.get_named_dim(name));
    for text in ["", "n +", "n / 2", "(n", "m", "n n", "min()", &"(".repeat(2000)] {
        assert_eq!(symbols.parse(text, &n), None, "{text}");
    }
}

#[test]
fn format_expression_parenthesizes_non_identifier() {
    let symbols = Symbols::new(InferenceMode::AssumeValid);
    for name in ["batch size", "in", "2d"] {
        assert_eq!(symbols.format_expression(symbols.get_named_dim(name)).as_deref(), Some(name));
        let sum = symbols.add(symbols.get_named_dim(name), 1);
        let text = symbols.format_expression(sum).unwrap();
        assert_eq!(text, format!("({name}) + 1"));
        assert_eq!(symbols.parse(&text, &|part| Some(symbols.get_named_dim(part))), Some(sum));
    }
}

#[test]
fn bounds_are_dropped_on_possible_overflow() {
    let symbols = Symbols::default();
    let clamped = symbols.max(symbols.make_integer(), Sym::Known(0));
    assert!(symbols.is_at_least(clamped, 0));
    assert!(!symbols.is_at_least(symbols.mul(clamped, 3), 0));
    assert!(!symbols.is_le(clamped, symbols.add(clamped, 1)));
    assert_ne!(symbols.div(symbols.mul(clamped, 2), 2), clamped);
}

#[test]
fn assume_shape_bounds_product_only_within_scope() {
    let symbols = Symbols::default();
    let (n, m) = (symbols.make_dim(), symbols.make_dim());
    let is_bounded = || symbols.is_at_least(symbols.product(&[n, m, 12.into()]), 0);
    assert!(!is_bounded());
    symbols.with_subgraph_scope(|| {
        symbols.assume_shape(&[n, 4.into(), m, symbols.sub(n, 2)]);
        assert!(is_bounded() && symbols.is_at_least(n, 2));
    });
    assert!(!is_bounded() && !symbols.is_at_least(n, 2));
}

#[test]
fn broadcast_preserves_zero_dimension() {
    let symbols = Symbols::new(InferenceMode::AssumeValid);
    let [n, m, clamped] = ["n", "m", "min(n, 512)"].map(|text| parse_expression(&symbols, text));
    let both = symbols.broadcast(n, m).unwrap();
    assert_eq!(symbols.format_expression(both).unwrap(), "max(n, m) * min(n, m, 1)");
    assert_eq!(symbols.broadcast(m, both), Some(both));
    assert_eq!(symbols.broadcast(clamped, n), Some(n));
    assert_eq!(symbols.broadcast(2.into(), 3.into()), None);
}

/// Builds random expressions and checks them against integer arithmetic at many dimension values.
#[test]
fn random_expressions_match_integer_arithmetic() {
    let points: Vec<[i64; 2]> = (0..14).flat_map(|n| (0..6).map(move |m| [n, m * 3])).collect();
    for seed in 0..1500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let symbols = Symbols::new(InferenceMode::AssumeValid);
        let mut pool: Vec<(Sym, Vec<i64>)> = vec![
            (symbols.get_named_dim("n"), points.iter().map(|point| point[0]).collect()),
            (symbols.get_named_dim("m"), points.iter().map(|point| point[1]).collect()),
        ];
        for _ in 0..6 {
            let number = rng.i64(-6..7);
            let (a, left) = pool[rng.usize(..pool.len())].clone();
            let constant = (Sym::Known(number), vec![number; points.len()]);
            let (b, right) =
                if rng.bool() { constant } else { pool[rng.usize(..pool.len())].clone() };
            if symbols.is_le_with_gap(a, number, b) {
                assert!(left.iter().zip(&right).all(|(a, b)| a + number <= *b), "seed {seed}");
            }
            let is_positive = right.iter().all(|&value| value > 0) && symbols.is_at_least(b, 1);
            let (symbol, operation): (_, fn(i64, i64) -> i64) = match rng.u8(..10) {
                0 => (symbols.sub(a, b), |a, b| a - b),
                1 if number.abs() < 3 => (symbols.mul(a, b), |a, b| a * b),
                2 => (symbols.min(a, b), i64::min),
                3 => (symbols.max(a, b), i64::max),
                4 => (symbols.compare_less(a, b), |a, b| (a < b).into()),
                5 | 6 if is_positive => (symbols.floor_div(a, b), i64::div_euclid),
                7 if is_positive => (symbols.modulo(a, b), i64::rem_euclid),
                8 if is_positive => (symbols.div(a, b), |a, b| a / b),
                _ => (symbols.add(a, b), |a, b| a + b),
            };
            pool.push((symbol, left.iter().zip(&right).map(|(&a, &b)| operation(a, b)).collect()));
        }
        let (last, values) = pool.last().unwrap();
        let Some(text) = symbols.format_expression(*last) else { continue };
        for (point, &value) in points.iter().zip(values) {
            let resolve_name = |name: &str| {
                Some(Sym::Known(point[["n", "m"].iter().position(|&known| known == name)?]))
            };
            assert_eq!(
                symbols.parse(&text, &resolve_name),
                Some(value.into()),
                "{text} at {point:?}"
            );
        }
    }
}
