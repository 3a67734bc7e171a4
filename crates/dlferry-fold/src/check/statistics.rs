//! Accumulates the differences and inner products of the elements of two tensors.

use dlferry_bridge::Scalar;

/// The number of independent accumulators in [`Statistics::from_finite_numbers`]. The compiler does
/// not reorder float additions, so it cannot vectorize a single sum.
const LANE_COUNT: usize = 4;

/// An error limit of `max(floor, absolute + relative * |expected|)`.
#[derive(Clone, Copy)]
pub(super) struct ErrorLimit {
    pub floor: f64,
    pub absolute: f64,
    pub relative: f64,
}

impl ErrorLimit {
    /// A limit that accepts no pair of numbers.
    pub const NONE: Self = Self { floor: -1.0, absolute: -1.0, relative: 0.0 };

    /// Returns whether `distance` from the finite number `expected` is within this limit.
    #[inline]
    pub fn contains(self, distance: f64, expected: f64) -> bool {
        // An infinite `relative` times 0 is NaN, so that only `floor` applies.
        (distance <= self.floor) | (distance <= self.absolute + self.relative * expected.abs())
    }
}

/// The totals over pairs of an actual and an expected element.
#[derive(Default)]
pub(super) struct Statistics {
    pub largest_distance: f64,
    pub mismatch_count: u64,
    /// The sums over the pairs that match only as a rounding error.
    pub rounding_error_sum: f64,
    pub squared_rounding_error: f64,
    /// The number of pairs in which both elements are finite. The remaining sums cover only those.
    pub finite_count: usize,
    pub expected_sum: f64,
    pub expected_squares: f64,
    actual_squares: f64,
    products: f64,
}

impl Statistics {
    /// Computes the statistics of two slices of equal length with vector instructions. Returns
    /// `None` if a number or a sum of squares is not finite.
    pub fn from_finite_numbers(
        actual: &[f64],
        expected: &[f64],
        [tolerance, rounding]: [ErrorLimit; 2],
    ) -> Option<Self> {
        let finite_count = expected.len();
        let pad = |rest: &[f64]| std::array::from_fn(|i| rest.get(i).copied().unwrap_or(0.0));
        let (actual, actual_rest) = actual.as_chunks::<LANE_COUNT>();
        let (expected, expected_rest) = expected.as_chunks::<LANE_COUNT>();
        let (actual_rest, expected_rest) = ([pad(actual_rest)], [pad(expected_rest)]);
        let [mut products, mut actual_squares, mut expected_squares] = [[0.0; LANE_COUNT]; 3];
        let [mut largest, mut rounding_errors, mut error_sums, mut expected_sums] =
            [[0.0; LANE_COUNT]; 4];
        let mut counts = [0; LANE_COUNT];
        for (actual, expected) in [(actual, expected), (&actual_rest[..], &expected_rest[..])] {
            for (actual, expected) in actual.iter().zip(expected) {
                for lane in 0..LANE_COUNT {
                    let (a, b) = (actual[lane], expected[lane]);
                    products[lane] += a * b;
                    actual_squares[lane] += a * a;
                    expected_squares[lane] += b * b;
                    expected_sums[lane] += b;
                    let distance = (a - b).abs();
                    largest[lane] = if distance > largest[lane] { distance } else { largest[lane] };
                    let differs = (a.to_bits() != b.to_bits()) & !tolerance.contains(distance, b);
                    let is_rounded = rounding.contains(distance, b);
                    let error = if differs & is_rounded { a - b } else { 0.0 };
                    error_sums[lane] += error;
                    rounding_errors[lane] += error * error;
                    counts[lane] += u64::from(differs & !is_rounded);
                }
            }
        }
        let statistics = Self {
            largest_distance: largest.into_iter().fold(0.0, f64::max),
            mismatch_count: counts.iter().sum(),
            rounding_error_sum: error_sums.iter().sum(),
            squared_rounding_error: rounding_errors.iter().sum(),
            finite_count,
            expected_sum: expected_sums.iter().sum(),
            expected_squares: expected_squares.iter().sum(),
            actual_squares: actual_squares.iter().sum(),
            products: products.iter().sum(),
        };
        (statistics.actual_squares + statistics.expected_squares).is_finite().then_some(statistics)
    }

    pub fn merge(&mut self, other: &Self) {
        self.largest_distance = self.largest_distance.max(other.largest_distance);
        self.mismatch_count += other.mismatch_count;
        self.rounding_error_sum += other.rounding_error_sum;
        self.squared_rounding_error += other.squared_rounding_error;
        self.finite_count += other.finite_count;
        self.expected_sum += other.expected_sum;
        self.expected_squares += other.expected_squares;
        self.actual_squares += other.actual_squares;
        self.products += other.products;
    }

    /// Adds one pair of elements to the inner products.
    pub fn add_products(&mut self, actual: Scalar, expected: Scalar) {
        let to_components = |scalar| match scalar {
            Scalar::Bool(value) => [f64::from(u8::from(value)), 0.0],
            Scalar::Int(value) => [value as f64, 0.0],
            Scalar::UInt(value) => [value as f64, 0.0],
            Scalar::Float(value) => [value, 0.0],
            Scalar::Complex(real, imaginary) => [real, imaginary],
            _ => [0.0; 2],
        };
        let component_count = 1 + usize::from(matches!(expected, Scalar::Complex(..)));
        let components = to_components(actual).into_iter().zip(to_components(expected));
        for (a, b) in components.take(component_count) {
            if a.is_finite() && b.is_finite() {
                self.products += a * b;
                self.actual_squares += a * a;
                self.expected_squares += b * b;
                self.expected_sum += b;
                self.finite_count += 1;
            }
        }
    }

    /// Returns the cosine similarity, or NaN if the largest distance is infinite. A tensor of zeros
    /// has the similarity 0 to any other tensor.
    pub fn compute_cosine_similarity(&self) -> f64 {
        let norms = self.actual_squares.sqrt() * self.expected_squares.sqrt();
        match (self.largest_distance, norms) {
            (0.0, _) => 1.0,
            (f64::INFINITY, _) | (_, f64::INFINITY) => f64::NAN,
            (_, 0.0) => 0.0,
            _ => (self.products / norms).clamp(-1.0, 1.0),
        }
    }
}
