//! The summaries' functions, as DataFusion's aggregates.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{DFSchema, ScalarValue, not_impl_err, plan_datafusion_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Expr, ExprSchemable, GroupsAccumulator, Signature, Volatility,
};
use datafusion::physical_expr::expressions::Literal;

use super::accumulator::{Cells, Recomputed};
use super::wrapper::Wrapper;
use super::{display, external};
use crate::summary::{self, Function, Kind, Question, Request, Side, values};

/// Our functions, which replace DataFusion's of the same names. Its `count`, `min` and `max` stay.
pub(super) fn functions() -> impl Iterator<Item = Arc<AggregateUDF>> {
    summary::functions().iter().flat_map(|function| {
        let wrappers = Wrapper::ALL.into_iter().filter(|wrapper| wrapper.can_wrap(function));
        wrappers.map(Some).chain([None]).map(move |wrapper| udf(function, wrapper))
    })
}

fn udf(function: &'static Function, wrapper: Option<Wrapper>) -> Arc<AggregateUDF> {
    let (name, aliases) = Wrapper::names(wrapper, function.names);
    let (reads, signature) = (Reads::Values(function, wrapper), Signature::user_defined(Volatility::Immutable));
    Arc::new(AggregateUDF::new_from_impl(Aggregate { name, aliases, reads, signature }))
}

fn reads(call: &AggregateFunction) -> Option<&Reads> {
    (call.func.inner().as_ref() as &dyn Any).downcast_ref::<Aggregate>().map(|aggregate| &aggregate.reads)
}

/// The calls of its lower and its upper bound at the default confidence, if `call` is an estimate that has them.
pub(super) fn bounds_of(call: &AggregateFunction) -> Option<[Expr; 2]> {
    let Reads::Values(function, None) = reads(call)? else { return None };
    let bound =
        |wrapper| Expr::AggregateFunction(AggregateFunction { func: udf(function, Some(wrapper)), ..call.clone() });
    function.has_bounds.then(|| Wrapper::BOUNDS.map(bound))
}

/// What a planned call on rows of `schema` asks of them, or `None` if no summary keeps that. `DISTINCT` is not looked at.
pub fn request_of(call: &AggregateFunction, schema: &DFSchema) -> Result<Option<Request>> {
    let arguments = &call.params.args;
    let types = arguments.iter().map(|argument| argument.get_type(schema)).collect::<Result<Vec<_>>>()?;
    match (reads(call), call.func.name(), &types[..]) {
        (Some(reads), ..) => {
            let constants: Vec<_> = arguments.iter().map(Expr::as_literal).collect();
            reads.request(&types, Some(&constants)).map(|(request, _)| Some(request))
        }
        (_, "count", [_]) => Ok(Some(Request::asking(Kind::count(), Question::Count))),
        (_, name @ ("min" | "max"), [input]) if values::is_plain(input) => {
            Ok(Some(Request::asking(Kind::extreme(input, name == "max"), Question::Value)))
        }
        _ => Ok(None),
    }
}

/// About as it was written. A bound stands for its estimate, which needs the same measure.
pub fn call_text(call: &AggregateFunction) -> String {
    let (mut name, params) = (call.func.name(), &call.params);
    let mut arguments: Vec<_> = params.args.iter().map(display).collect();
    if let Some(Reads::Values(function, _)) = reads(call) {
        let unnamed = arguments.iter().skip(1).position(|text| text == "NULL").map_or(usize::MAX, |gap| gap + 1);
        let given = arguments
            .into_iter()
            .zip(function.parameters)
            .enumerate()
            .filter(|(at, (text, _))| *at == 0 || text != "NULL");
        arguments =
            given.map(|(at, (text, name))| if at < unnamed { text } else { format!("{name} => {text}") }).collect();
        name = function.name();
    }
    let arguments = if name.ends_with("count") && arguments == ["1"] { "*".to_owned() } else { arguments.join(", ") };
    let filter = params.filter.as_ref().map_or(String::new(), |filter| format!(" FILTER (WHERE {})", display(filter)));
    format!("{name}({}{arguments}){filter}", if params.distinct { "DISTINCT " } else { "" })
}

/// An aggregate that merges saved cells of the request's kind, and answers as `output`.
pub fn merging(request: Request, output: FieldRef) -> AggregateUDF {
    // The optimiser takes calls with one name and the same arguments for the same call.
    let (name, signature) = (format!("merge {request:?}"), Signature::any(1, Volatility::Immutable));
    AggregateUDF::new_from_impl(Aggregate {
        name,
        aliases: Vec::new(),
        reads: Reads::Cells(request, output),
        signature,
    })
}

/// What it asks of saved cells, if it merges them.
pub fn merged_request(call: &AggregateFunction) -> Option<&Request> {
    if let Reads::Cells(request, _) = reads(call)? { Some(request) } else { None }
}

#[derive(Debug)]
struct Aggregate {
    name: String,
    aliases: Vec<String>,
    reads: Reads,
    signature: Signature,
}

#[derive(Debug)]
enum Reads {
    /// A bound's confidence follows all of the function's own arguments.
    Values(&'static Function, Option<Wrapper>),
    Cells(Request, FieldRef),
}

impl PartialEq for Aggregate {
    fn eq(&self, other: &Aggregate) -> bool {
        self.name == other.name
    }
}

impl Eq for Aggregate {}

impl Hash for Aggregate {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl Reads {
    /// Also gives the types that the arguments must have.
    fn request(
        &self,
        types: &[DataType],
        constants: Option<&[Option<&ScalarValue>]>,
    ) -> Result<(Request, Vec<DataType>)> {
        let (function, wrapper) = match self {
            Reads::Values(function, wrapper) => (function, *wrapper),
            Reads::Cells(request, _) => return Ok((request.clone(), types.to_vec())),
        };
        let own = if wrapper.is_some() { types.len().min(function.parameters.len()) } else { types.len() };
        let confidence = constants.and_then(|constants| constants.get(own).copied());
        let side = wrapper.map_or(Ok(Side::Estimate), |wrapper| wrapper.side(confidence))?;
        let planned = function.request(&types[..own], constants.map(|constants| &constants[..own]), side);
        let (request, coerced) = planned.map_err(|error| plan_datafusion_err!("{error:#}"))?;
        let request = if wrapper == Some(Wrapper::Size) { request.for_size() } else { request };
        Ok((request, [&coerced, &types[own..]].concat()))
    }

    fn cells(&self, call: &AccumulatorArgs) -> Result<Cells> {
        let constants =
            call.exprs.iter().map(|expr| (expr.as_ref() as &dyn Any).downcast_ref::<Literal>().map(Literal::value));
        let types: Vec<_> = call.expr_fields.iter().map(|field| field.data_type().clone()).collect();
        let (request, _) = self.request(&types, Some(&constants.collect::<Vec<_>>()))?;
        if call.is_distinct && request.inputs.len() > 1 {
            return not_impl_err!("DISTINCT in an aggregate of several columns");
        }
        Ok(Cells::new(request, matches!(self, Reads::Cells(..))))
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
        self.reads.request(given, None).map(|(_, coerced)| coerced)
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match &self.reads {
            Reads::Cells(_, output) => Ok(output.data_type().clone()),
            reads => reads.request(arguments, None)?.0.output_type().map_err(external),
        }
    }

    fn is_nullable(&self) -> bool {
        !matches!(&self.reads, Reads::Cells(_, output) if !output.is_nullable())
    }

    /// What a correlated subquery gives when it finds no rows. It is not told the arguments, so integers stand in.
    fn default_value(&self, kind: &DataType) -> Result<ScalarValue> {
        let request = match &self.reads {
            Reads::Cells(request, _) => Some(request.clone()),
            reads @ Reads::Values(function, _) => (1..=function.parameters.len())
                .find_map(|count| reads.request(&vec![DataType::Int64; count], None).ok())
                .map(|(request, _)| request),
        };
        let of_nothing = request.and_then(|request| request.of_nothing().ok()?.cast_to(kind).ok());
        of_nothing.map_or_else(|| ScalarValue::try_from(kind), Ok)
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
        if call.is_distinct { self.create_sliding_accumulator(call) } else { Ok(Box::new(self.reads.cells(&call)?)) }
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Recomputed::new(self.reads.cells(&call)?, &call)))
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        !call.is_distinct
    }

    fn create_groups_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn GroupsAccumulator>> {
        Ok(Box::new(self.reads.cells(&call)?))
    }
}
