//! SQL's aggregate functions, as questions put to summaries.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{Accumulator, AggregateUDF, AggregateUDFImpl, GroupsAccumulator, Signature, Volatility};
use datafusion::physical_expr::expressions::Literal;

use super::accumulator::{Cells, Recomputed};
use crate::summary::{Kind, Question, Side};

pub const DEFAULT_CONFIDENCE: f64 = 0.95;
const MAX_TOP: f64 = 1000.0;

/// A call's meaning: the summary that folds its first argument, and what is then read from it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Request {
    pub kind: Kind,
    pub question: Question,
    /// What is wanted of an approximation; `None` if only the exact value will do.
    pub side: Option<Side>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Function {
    Sum,
    Mean,
    Variance { of_sample: bool, root: bool },
    Distinct,
    Quantile,
    Median,
    Top,
    ApproxCount,
    ApproxSum,
    ApproxMean,
}

const FUNCTIONS: [(Function, &[&str]); 13] = [
    (Function::Sum, &["sum"]),
    (Function::Mean, &["avg", "mean"]),
    (Function::Variance { of_sample: true, root: false }, &["var", "variance", "var_samp", "var_sample"]),
    (Function::Variance { of_sample: false, root: false }, &["var_pop", "var_population"]),
    (Function::Variance { of_sample: true, root: true }, &["stddev", "stddev_samp"]),
    (Function::Variance { of_sample: false, root: true }, &["stddev_pop"]),
    (Function::Distinct, &["approx_distinct", "approx_count_distinct"]),
    (Function::Quantile, &["approx_quantile", "approx_percentile"]),
    (Function::Median, &["approx_median"]),
    (Function::Top, &["approx_top_k"]),
    (Function::ApproxCount, &["approx_count"]),
    (Function::ApproxSum, &["approx_sum"]),
    (Function::ApproxMean, &["approx_avg"]),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Bound {
    Lower,
    Upper,
}

/// Our functions, which replace DataFusion's of the same names. Its `count`, `min` and `max` stay.
pub(super) fn functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    FUNCTIONS.into_iter().flat_map(|(function, names)| {
        let bounds = [("lower_bound", Bound::Lower), ("upper_bound", Bound::Upper)];
        let bounded = bounds
            .into_iter()
            .filter_map(move |(wrapper, bound)| Some((bound_name(wrapper, names[0])?, &[][..], Some(bound))));
        bounded.chain([(names[0].to_owned(), &names[1..], None)]).map(move |(name, aliases, bound)| {
            let aliases = aliases.iter().map(|alias| alias.to_string()).collect();
            let reads = Reads::Values(function, bound);
            Arc::new(AggregateUDF::new_from_impl(Aggregate {
                name,
                aliases,
                reads,
                signature: Signature::user_defined(Volatility::Immutable),
            }))
        })
    })
}

/// The internal name of `wrapper(inner(…))`, if `inner` has bounds.
pub(super) fn bound_name(wrapper: &str, inner: &str) -> Option<String> {
    let (function, names) = FUNCTIONS.iter().find(|(_, names)| names.contains(&inner))?;
    (names[0].starts_with("approx_") && *function != Function::Top).then(|| format!("{wrapper} of {}", names[0]))
}

/// The call that gives a `wrapper` bound at the default confidence, if `call` is an estimate or a bound.
pub fn bound_of(call: &AggregateFunction, wrapper: &str) -> Option<AggregateFunction> {
    let name = call.func.name().rsplit(' ').next()?;
    let mut bound =
        AggregateFunction { func: super::planner::aggregate_named(&bound_name(wrapper, name)?)?, ..call.clone() };
    bound.params.args.truncate(if name == "approx_quantile" { 2 } else { 1 });
    Some(bound)
}

/// What a planned call asks of its values, or `None` if no summary keeps that. `DISTINCT` is not looked at.
pub fn request_of(call: &AggregateFunction) -> Result<Option<Request>> {
    let Some(aggregate) = (call.func.inner().as_ref() as &dyn Any).downcast_ref::<Aggregate>() else {
        return Ok(match call.func.name() {
            "count" if call.params.args.len() == 1 => {
                Some(Request { kind: Kind::Count, question: Question::Count, side: None })
            }
            "min" => Some(Request { kind: Kind::Min, question: Question::Value, side: None }),
            "max" => Some(Request { kind: Kind::Max, question: Question::Value, side: None }),
            _ => None,
        });
    };
    aggregate.request(call.params.args[1..].iter().map(|argument| argument.as_literal())).map(Some)
}

/// An aggregate that merges saved cells of `request.kind` over `input`, and answers as `output`.
pub fn merging(request: Request, input: DataType, output: FieldRef) -> AggregateUDF {
    // The optimiser takes calls with one name and the same arguments for the same call.
    let (name, signature) = (format!("merge {request:?}"), Signature::any(1, Volatility::Immutable));
    AggregateUDF::new_from_impl(Aggregate {
        name,
        aliases: Vec::new(),
        reads: Reads::Cells { request, input, output },
        signature,
    })
}

pub fn is_merging(call: &AggregateFunction) -> bool {
    let aggregate = (call.func.inner().as_ref() as &dyn Any).downcast_ref::<Aggregate>();
    aggregate.is_some_and(|aggregate| matches!(aggregate.reads, Reads::Cells { .. }))
}

#[derive(Debug, PartialEq)]
struct Aggregate {
    name: String,
    aliases: Vec<String>,
    reads: Reads,
    signature: Signature,
}

#[derive(Debug, PartialEq)]
enum Reads {
    Values(Function, Option<Bound>),
    Cells { request: Request, input: DataType, output: FieldRef },
}

// A request's floats are checked to lie in a range, so none is NaN.
impl Eq for Aggregate {}

impl Hash for Aggregate {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl Aggregate {
    /// `constants` are the arguments after the first, as far as they are literals.
    fn request<'a>(&self, mut constants: impl Iterator<Item = Option<&'a ScalarValue>>) -> Result<Request> {
        let (function, bound) = match self.reads {
            Reads::Values(function, bound) => (function, bound),
            Reads::Cells { request, .. } => return Ok(request),
        };
        let mut number = |what: &str, default: Option<f64>, is_allowed: fn(f64) -> bool| {
            let given = constants.next().map_or(default, |constant| match constant {
                Some(ScalarValue::Float64(number)) => *number,
                _ => None,
            });
            given.filter(|number| is_allowed(*number)).ok_or_else(|| plan_datafusion_err!("{} needs {what}", self.name))
        };
        let rank = match function {
            Function::Quantile => {
                number("a constant rank from 0 to 1, such as 0.99", None, |rank| (0.0..=1.0).contains(&rank))?
            }
            _ => 0.5,
        };
        let mut confidence = || {
            number("a constant confidence from 0.5 to 0.999", Some(DEFAULT_CONFIDENCE), |c| (0.5..=0.999).contains(&c))
        };
        let side = match bound {
            None => Side::Estimate,
            Some(Bound::Lower) => Side::Lower(confidence()?),
            Some(Bound::Upper) => Side::Upper(confidence()?),
        };
        let (kind, question) = match function {
            Function::Sum => (Kind::Sum, Question::Value),
            Function::Mean | Function::ApproxMean => (Kind::Sum, Question::Mean),
            Function::ApproxCount => (Kind::Count, Question::Count),
            Function::ApproxSum => (Kind::Sum, Question::Total),
            Function::Variance { of_sample, root } => (Kind::Moments, Question::Variance { of_sample, root }),
            Function::Distinct => (Kind::Distinct, Question::Distinct(side)),
            Function::Quantile | Function::Median => (Kind::Quantiles, Question::Quantile(rank, side)),
            Function::Top => {
                let k = number("a constant whole number from 1 to 1000", None, |k| {
                    (1.0..=MAX_TOP).contains(&k) && k.fract() == 0.0
                })?;
                (Kind::top(k as usize), Question::Top(k as usize))
            }
        };
        Ok(Request { kind, question, side: self.name.contains("approx_").then_some(side) })
    }

    fn cells(&self, call: &AccumulatorArgs) -> Result<Cells> {
        let literals = call.exprs[1..]
            .iter()
            .map(|expr| (expr.as_ref() as &dyn Any).downcast_ref::<Literal>().map(Literal::value));
        let request = self.request(literals)?;
        Ok(match &self.reads {
            Reads::Values(..) => Cells::of_values(request, call.expr_fields[0].data_type().clone()),
            Reads::Cells { input, .. } => Cells::of_saved(request, input.clone()),
        })
    }
}

impl AggregateUDFImpl for Aggregate {
    fn name(&self) -> &str {
        &self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        let Reads::Values(function, bound) = self.reads else { return Ok(given.to_vec()) };
        let needed = if matches!(function, Function::Quantile | Function::Top) { 2 } else { 1 };
        if !(needed..=needed + usize::from(bound.is_some())).contains(&given.len()) {
            return plan_err!("{} takes {}", self.name, if needed == 1 { "one argument" } else { "two arguments" });
        }
        let input = if given[0].is_null() { DataType::Float64 } else { given[0].clone() };
        let kind = match function {
            Function::ApproxCount => Kind::Count,
            Function::Distinct | Function::Top => Kind::Distinct,
            _ => Kind::Sum,
        };
        if !kind.takes(&input) {
            return plan_err!("{} cannot take values of type {input}", self.name);
        }
        Ok([input].into_iter().chain(given[1..].iter().map(|_| DataType::Float64)).collect())
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        Ok(match &self.reads {
            Reads::Values(Function::Sum, _) => Kind::sum_type(&arguments[0]),
            Reads::Values(Function::Distinct | Function::ApproxCount, _) => DataType::Int64,
            Reads::Values(Function::Top, _) => Kind::top_type(&arguments[0]),
            Reads::Values(..) => DataType::Float64,
            Reads::Cells { output, .. } => output.data_type().clone(),
        })
    }

    fn is_nullable(&self) -> bool {
        !matches!(&self.reads, Reads::Cells { output, .. } if !output.is_nullable())
    }

    /// What a correlated subquery gives when it finds no rows.
    fn default_value(&self, kind: &DataType) -> Result<ScalarValue> {
        match self.reads {
            Reads::Values(Function::Distinct | Function::ApproxCount, _)
            | Reads::Cells { request: Request { question: Question::Count | Question::Distinct(_), .. }, .. } => {
                ScalarValue::new_zero(kind)
            }
            _ => ScalarValue::try_from(kind),
        }
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        let kind = if call.is_distinct {
            DataType::new_list(call.input_fields[0].data_type().clone(), true)
        } else {
            DataType::LargeBinary
        };
        Ok(vec![Arc::new(Field::new(format!("{}[state]", call.name), kind, true))])
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        if call.is_distinct { self.create_sliding_accumulator(call) } else { Ok(Box::new(self.cells(&call)?)) }
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Recomputed::new(self.cells(&call)?, call.is_distinct)))
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        !call.is_distinct
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.cells(&call)?))
    }
}
