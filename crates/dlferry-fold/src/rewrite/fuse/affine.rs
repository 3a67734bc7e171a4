//! Interprets a node as `x * scale + shift`, with a constant scale and shift per channel.

use dlferry_graph::{graph::ValueId, ops::Kind};

use super::{RewriteContext, floats};

/// The channel axis, which is axis 1 of a convolution's output or of a matrix.
#[derive(Clone, Copy)]
pub struct Channels {
    pub count: usize,
    /// The rank of the tensor that has the channel axis.
    pub rank: usize,
}

/// A per-channel scale and shift. Each is `None` if the node does not apply it.
pub struct Affine {
    pub scale: Option<Vec<f64>>,
    pub shift: Option<Vec<f64>>,
}

impl Affine {
    /// Returns the transform that the node applies to its input at `input_index`.
    pub fn from_node(
        context: &RewriteContext<'_>,
        input_index: usize,
        channels: Channels,
    ) -> Option<Self> {
        if context.has_kind(Kind::BatchNormalization) {
            return if input_index == 0 {
                Self::from_normalization(context, channels)
            } else {
                None
            };
        }
        let operand = channels.read_channel_values(context, context.input(1 - input_index)?)?;
        let map_operand =
            |transform: fn(f64) -> f64| Some(operand.iter().copied().map(transform).collect());
        let (scale, shift) = match (context.kind(), input_index) {
            (Kind::Mul, _) => (map_operand(|factor| factor), None),
            (Kind::Div, 0) => (map_operand(f64::recip), None),
            (Kind::Add, _) => (None, map_operand(|term| term)),
            (Kind::Sub, 0) => (None, map_operand(|term| -term)),
            (Kind::Sub, _) => (map_operand(|_| -1.0), map_operand(|term| term)),
            _ => return None,
        };
        Some(Self { scale, shift })
    }

    fn from_normalization(context: &RewriteContext<'_>, channels: Channels) -> Option<Self> {
        let epsilon = context.read_node(|inference| {
            // In these modes the node does not use one stored mean and variance per channel.
            if inference.get_flag("training_mode") || inference.get_int("spatial") == Some(0) {
                return None;
            }
            Some(f64::from(inference.get_float("epsilon").unwrap_or(1e-5)))
        })?;
        let read_input = |index| channels.read_vector(context, context.input(index)?);
        let gain = read_input(1)?;
        let bias = read_input(2)?;
        let mean = read_input(3)?;
        let variance = read_input(4)?;
        let indices = 0..channels.count;
        let scale: Vec<f64> =
            indices.clone().map(|c| gain[c] / (variance[c] + epsilon).sqrt()).collect();
        let shift = indices.map(|c| bias[c] - mean[c] * scale[c]).collect();
        Some(Self { scale: Some(scale), shift: Some(shift) })
    }
}

impl Channels {
    /// Reads the constant `value` as one number per channel, if it broadcasts along every other
    /// axis.
    pub fn read_channel_values(
        self,
        context: &RewriteContext<'_>,
        value: ValueId,
    ) -> Option<Vec<f64>> {
        let shape = context.get_fact(value).shape()?;
        let first_axis = self.rank.checked_sub(shape.len())?;
        let fits =
            |(axis, &dim): (usize, &i64)| dim == 1 || (axis == 1 && dim == self.count as i64);
        if !(first_axis..).zip(&shape).all(fits) {
            return None;
        }
        Some(floats::read_floats(context, value)?.into_iter().cycle().take(self.count).collect())
    }

    /// Reads the constant `value` if it is a vector with one element per channel.
    pub fn read_vector(self, context: &RewriteContext<'_>, value: ValueId) -> Option<Vec<f64>> {
        if context.get_fact(value).shape()? != [self.count as i64] {
            return None;
        }
        floats::read_floats(context, value)
    }
}
