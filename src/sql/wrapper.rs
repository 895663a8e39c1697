//! Functions that wrap another's call. `lower_bound(f(x), c)` is planned as `lower_bound of f(x, c)`.

use datafusion::arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::Expr;

use super::{aggregate, sketch_scalar};
use crate::summary::{Function, Side};

pub const DEFAULT_CONFIDENCE: f64 = 0.95;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Wrapper {
    Lower,
    Upper,
    Size,
}

impl Wrapper {
    pub const ALL: [Wrapper; 3] = [Wrapper::Lower, Wrapper::Upper, Wrapper::Size];
    pub const BOUNDS: [Wrapper; 2] = [Wrapper::Lower, Wrapper::Upper];

    pub fn name(self) -> &'static str {
        ["lower_bound", "upper_bound", "stored_bytes"][self as usize]
    }

    pub fn can_wrap(self, function: &Function) -> bool {
        self == Wrapper::Size || function.has_bounds
    }

    /// The name of the function with these `names`, in a wrapper or not, and its aliases.
    pub fn names(wrapper: Option<Wrapper>, names: &[&str]) -> (String, Vec<String>) {
        match wrapper {
            Some(wrapper) => (format!("{} of {}", wrapper.name(), names[0]), Vec::new()),
            None => (names[0].to_owned(), names[1..].iter().map(ToString::to_string).collect()),
        }
    }

    /// The `confidence` may be left out, or be no constant.
    pub fn side(self, confidence: Option<Option<&ScalarValue>>) -> Result<Side> {
        let as_float = |given: Option<&ScalarValue>| given?.cast_to(&DataType::Float64).ok();
        match confidence.map_or(Some(DEFAULT_CONFIDENCE.into()), as_float) {
            Some(ScalarValue::Float64(Some(confidence @ 0.5..=0.999))) => {
                Ok([Side::Lower(confidence), Side::Upper(confidence), Side::Estimate][self as usize])
            }
            _ => plan_err!("{} needs a constant confidence from 0.5 to 0.999", self.name()),
        }
    }
}

/// Its lower and its upper bound at the default confidence, if it is a call of an estimate that has them.
pub fn bounds_of(expr: &Expr) -> Option<[Expr; 2]> {
    match expr {
        Expr::Alias(alias) => bounds_of(&alias.expr),
        Expr::AggregateFunction(call) => aggregate::bounds_of(call),
        Expr::ScalarFunction(call) => sketch_scalar::bounds_of(call),
        _ => None,
    }
}
