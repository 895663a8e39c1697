//! Haar wavelets, for any number of values: each range is cut at the greatest power of two within it.
//!
//! A coefficient's place is its cut, and the mean's is 0.

use super::{Method, coefficients, greatest};

pub const METHOD: Method = Method {
    name: "haar",
    compress: |values, terms| {
        let mut coefficients = vec![0.0; values.len()];
        coefficients[0] = analyse(values, &mut coefficients) / (values.len() as f64).sqrt();
        greatest(coefficients, terms)
    },
    expand: |terms, length| {
        let (coefficients, mut values) = (coefficients(terms, length), vec![0.0; length]);
        synthesise(coefficients[0] / (length as f64).sqrt(), &coefficients, &mut values);
        values
    },
};

/// The cut, and how many values lie on its left and its right.
fn cut(length: usize) -> (usize, f64, f64) {
    let cut = length.next_power_of_two() / 2;
    (cut, cut as f64, (length - cut) as f64)
}

/// Gives the values' sum.
fn analyse(values: &[f64], coefficients: &mut [f64]) -> f64 {
    if let [value] = values {
        return *value;
    }
    let (cut, left, right) = cut(values.len());
    let sums = (analyse(&values[..cut], &mut coefficients[..cut]), analyse(&values[cut..], &mut coefficients[cut..]));
    coefficients[cut] = (sums.0 * right - sums.1 * left) / (left * right * (left + right)).sqrt();
    sums.0 + sums.1
}

fn synthesise(mean: f64, coefficients: &[f64], values: &mut [f64]) {
    if let [value] = values {
        return *value = mean;
    }
    let (cut, left, right) = cut(values.len());
    let unit = if coefficients[cut] == 0.0 { 0.0 } else { coefficients[cut] / (left * right * (left + right)).sqrt() };
    synthesise(mean + unit * right, &coefficients[..cut], &mut values[..cut]);
    synthesise(mean - unit * left, &coefficients[cut..], &mut values[cut..]);
}
