//! Exponentially weighted moving averages.

use std::ops::{Add, Mul, Sub};

/// An exponentially weighted moving average of `f32` or `f64` samples, starting at zero by default.
///
/// It has the size of its float: callers pass the smoothing constant to each update.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct MovingAverage<T = f64>(T);

impl<T: Copy + Add<Output = T> + Sub<Output = T> + Mul<Output = T>> MovingAverage<T> {
    pub fn new(value: T) -> Self {
        Self(value)
    }

    pub fn get(self) -> T {
        self.0
    }

    /// Moves the average toward `sample` by the fraction `weight`, which is between 0 and 1.
    pub fn add_sample(&mut self, sample: T, weight: T) {
        self.0 = self.0 + weight * (sample - self.0);
    }

    /// Multiplies the value by `decay` and adds `sample`.
    ///
    /// The result is the average scaled by `1 / (1 - decay)`. The ratio of two such values, such as bytes and
    /// seconds, is a weighted mean without bias toward the initial zero.
    pub fn add_with_decay(&mut self, sample: T, decay: T) {
        self.0 = self.0 * decay + sample;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn add_sample_moves_average_by_weight() {
        let mut average = MovingAverage::new(8.0_f32);
        average.add_sample(16.0, 0.25);
        assert_eq!((average.get(), size_of_val(&average)), (10.0, 4));
    }

    #[test]
    fn add_with_decay_scales_previous_value() {
        let mut sum = MovingAverage::new(8.0);
        sum.add_with_decay(1.0, 0.5);
        assert_eq!(sum.get(), 5.0);
    }
}
