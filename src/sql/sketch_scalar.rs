//! The functions of sketches, as DataFusion's scalar functions.

use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use datafusion::arrow::array::{Array, AsArray, new_empty_array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, exec_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::expr::ScalarFunction;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use super::Allowance;
use super::wrapper::Wrapper;
use crate::summary::{Side, SketchFunction, sketch_functions};

pub(super) fn functions() -> impl Iterator<Item = Arc<ScalarUDF>> {
    sketch_functions().flat_map(|function| {
        let bounds = Wrapper::BOUNDS.into_iter().filter(|_| function.has_bounds);
        bounds.map(Some).chain([None]).map(move |wrapper| udf(function, wrapper))
    })
}

fn udf(function: &'static SketchFunction, wrapper: Option<Wrapper>) -> Arc<ScalarUDF> {
    let ((name, aliases), signature) =
        (Wrapper::names(wrapper, function.names), Signature::user_defined(Volatility::Immutable));
    Arc::new(ScalarUDF::new_from_impl(OfSketches { name, aliases, function, wrapper, signature }))
}

pub(super) fn bounds_of(call: &ScalarFunction) -> Option<[Expr; 2]> {
    let own = (call.func.inner().as_ref() as &dyn Any).downcast_ref::<OfSketches>()?;
    let bound = |wrapper| udf(own.function, Some(wrapper)).call(call.args.clone());
    (own.function.has_bounds && own.wrapper.is_none()).then(|| Wrapper::BOUNDS.map(bound))
}

#[derive(Debug)]
struct OfSketches {
    name: String,
    aliases: Vec<String>,
    function: &'static SketchFunction,
    wrapper: Option<Wrapper>,
    signature: Signature,
}

impl PartialEq for OfSketches {
    fn eq(&self, other: &OfSketches) -> bool {
        self.name == other.name
    }
}

impl Eq for OfSketches {}

impl Hash for OfSketches {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl OfSketches {
    /// A bound's confidence follows them.
    fn sketches(&self, arguments: usize) -> usize {
        if self.wrapper.is_some() { arguments.min(*self.function.sketches.end()) } else { arguments }
    }
}

impl ScalarUDFImpl for OfSketches {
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
        let ((sketches, confidence), allowed) = (given.split_at(self.sketches(given.len())), &self.function.sketches);
        if !allowed.contains(&sketches.len()) || !sketches.iter().all(|kind| kind.is_binary() || kind.is_null()) {
            let more = if allowed.start() < allowed.end() { " or more" } else { "" };
            let example = "theta_sketch(x) or count_sketch(x)";
            return plan_err!(
                "{} takes {}{more} of what an aggregate such as {example} gives",
                self.function.names[0],
                allowed.start()
            );
        }
        Ok([&vec![DataType::Binary; sketches.len()], confidence].concat())
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.function.output.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let (sketches, confidence) = call.args.split_at(self.sketches(call.args.len()));
        let confidence =
            confidence.first().map(|given| if let ColumnarValue::Scalar(own) = given { Some(own) } else { None });
        let side = self.wrapper.map_or(Ok(Side::Estimate), |wrapper| wrapper.side(confidence))?;
        // A constant is not repeated for each row, since it may be large.
        let columns = sketches.iter().map(|sketch| sketch.clone().into_array(1)).collect::<Result<Vec<_>>>()?;
        let (allowance, mut results) = (Allowance::current(), Vec::new());
        let mut held = allowance.reserve();
        for row in 0..call.number_rows {
            let images = columns.iter().map(|column| (column.as_binary::<i32>(), row.min(column.len() - 1)));
            let images: Option<Vec<_>> =
                images.map(|(column, row)| column.is_valid(row).then(|| column.value(row))).collect();
            let result = images.map(|images| (self.function.apply)(&images, side)).transpose();
            let result = result.map_err(|error| exec_datafusion_err!("{}: {error:#}", self.function.names[0]))?;
            let result = result.map_or_else(|| ScalarValue::try_from(&self.function.output), Ok)?;
            held.grow(2 * result.size())?;
            results.push(result);
        }
        let results = if results.is_empty() {
            new_empty_array(&self.function.output)
        } else {
            ScalarValue::iter_to_array(results)?
        };
        Ok(ColumnarValue::Array(results))
    }
}
