//! The Fourier and cosine transforms, scaled to be orthonormal.

use std::f64::consts::SQRT_2;
use std::sync::{Arc, LazyLock};

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use rustdct::algorithm::Type2And3ConvertToFft;
use rustdct::num_complex::Complex;
use rustdct::rustfft::{Fft, FftPlannerScalar};
use rustdct::{Dct2, Dct3};

use super::{Method, coefficients, greatest};

/// Of all the plans that are kept. Each value takes up to about a hundred bytes.
const PLANNED_VALUES: u64 = 200_000;

struct Plan {
    fourier: Arc<dyn Fft<f64>>,
    cosine: Type2And3ConvertToFft<f64>,
}

#[derive(Clone)]
struct ByLength;

impl Weighter<usize, Arc<Plan>> for ByLength {
    fn weight(&self, length: &usize, _: &Arc<Plan>) -> u64 {
        *length as u64
    }
}

fn plan(length: usize) -> Arc<Plan> {
    static PLANS: LazyLock<Cache<usize, Arc<Plan>, ByLength>> =
        LazyLock::new(|| Cache::with_weighter(32, PLANNED_VALUES, ByLength));
    PLANS.get(&length).unwrap_or_else(|| {
        // The planner that picks instructions by the processor would round differently on each.
        let fourier = FftPlannerScalar::new().plan_fft_forward(length);
        let plan = Arc::new(Plan { cosine: Type2And3ConvertToFft::new(fourier.clone()), fourier });
        PLANS.insert(length, plan.clone());
        plan
    })
}

/// Place 0 is the mean. Each frequency then has a place for its cosine, and one for its sine if it has any.
pub const FOURIER: Method = Method {
    name: "fourier",
    compress: |values, terms| {
        let (length, mut spectrum) = (values.len(), Vec::from_iter(values.iter().map(Complex::from)));
        plan(length).fourier.process(&mut spectrum);
        let coefficient = |place: usize| {
            let wave = spectrum[place.div_ceil(2)] * fourier_scale(place, length);
            if is_sine(place) { wave.im } else { wave.re }
        };
        greatest((0..length).map(coefficient).collect(), terms)
    },
    expand: |terms, length| {
        // Of a conjugate, the forward transform has the same real part as the inverse.
        let mut spectrum = vec![Complex::default(); length];
        for (place, coefficient) in terms.iter().map(|&(place, coefficient)| (place as usize, coefficient)) {
            let unit = if is_sine(place) { -Complex::I } else { Complex::ONE };
            spectrum[place.div_ceil(2)] += unit * coefficient * fourier_scale(place, length);
        }
        plan(length).fourier.process(&mut spectrum);
        spectrum.into_iter().map(|value| value.re).collect()
    },
};

fn is_sine(place: usize) -> bool {
    place > 0 && place.is_multiple_of(2)
}

fn fourier_scale(place: usize, length: usize) -> f64 {
    let has_twin = place > 0 && 2 * place.div_ceil(2) < length;
    (if has_twin { SQRT_2 } else { 1.0 }) / (length as f64).sqrt()
}

pub const COSINE: Method = Method {
    name: "cosine",
    compress: |values, terms| {
        let (mut coefficients, scale) = (values.to_vec(), (2.0 / values.len() as f64).sqrt());
        plan(values.len()).cosine.process_dct2(&mut coefficients);
        coefficients[0] /= SQRT_2;
        greatest(coefficients.into_iter().map(|coefficient| coefficient * scale).collect(), terms)
    },
    expand: |terms, length| {
        let (mut values, scale) = (coefficients(terms, length), (2.0 / length as f64).sqrt());
        values[0] *= SQRT_2;
        plan(length).cosine.process_dct3(&mut values);
        values.into_iter().map(|value| value * scale).collect()
    },
};
